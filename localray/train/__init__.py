"""Distributed training, with the API of Ray Train.

Names are imported on first use, because Tune's trials import this package too.
"""

from typing import TYPE_CHECKING

from localray.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from localray.train.backend import BackendConfig
    from localray.train.callback import UserCallback
    from localray.train.checkpoints import (
        CheckpointConsistencyMode,
        CheckpointUploadMode,
        ReportedCheckpoint,
        ReportedCheckpointStatus,
    )
    from localray.train.config import FailureConfig, RunConfig, ScalingConfig
    from localray.train.context import TrainContext
    from localray.train.data_config import TRAIN_DATASET_KEY, DataConfig
    from localray.train.errors import (
        ControllerError,
        PreemptionError,
        TrainingFailedError,
        WorkerGroupError,
    )
    from localray.train.functions import (
        get_all_reported_checkpoints,
        get_context,
        get_dataset_shard,
        get_preemption_info,
        report,
    )
    from localray.train.preemption import PreemptionInfo
    from localray.training.checkpoint import Checkpoint
    from localray.training.session import get_checkpoint
    from localray.tune import CheckpointConfig, Result, SyncConfig
else:

    def __getattr__(name):
        return lazy_attribute(__name__, name, _SOURCES)

    def __dir__():
        return __all__


_SOURCES = {
    "localray.train.backend": "BackendConfig",
    "localray.train.callback": "UserCallback",
    "localray.train.checkpoints": "CheckpointConsistencyMode CheckpointUploadMode "
    "ReportedCheckpoint ReportedCheckpointStatus",
    "localray.train.config": "FailureConfig RunConfig ScalingConfig",
    "localray.train.context": "TrainContext",
    "localray.train.data_config": "DataConfig TRAIN_DATASET_KEY",
    "localray.train.errors": "ControllerError PreemptionError TrainingFailedError WorkerGroupError",
    "localray.train.functions": "get_all_reported_checkpoints get_context get_dataset_shard "
    "get_preemption_info report",
    "localray.train.preemption": "PreemptionInfo",
    "localray.training.checkpoint": "Checkpoint",
    "localray.training.session": "get_checkpoint",
    "localray.tune": "CheckpointConfig Result SyncConfig",
}

__all__ = [
    "TRAIN_DATASET_KEY",
    "BackendConfig",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointConsistencyMode",
    "CheckpointUploadMode",
    "ControllerError",
    "DataConfig",
    "FailureConfig",
    "PreemptionError",
    "PreemptionInfo",
    "ReportedCheckpoint",
    "ReportedCheckpointStatus",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "SyncConfig",
    "TrainContext",
    "TrainingFailedError",
    "UserCallback",
    "WorkerGroupError",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "get_preemption_info",
    "report",
]
