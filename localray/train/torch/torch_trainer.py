"""The trainer for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from localray.train.config import ScalingConfig
from localray.train.data_config import DataConfig
from localray.train.data_parallel_trainer import DataParallelTrainer
from localray.train.torch.config import TorchConfig
from localray.training.checkpoint import Checkpoint
from localray.training.checks import check_type
from localray.tune import RunConfig


class TorchTrainer(DataParallelTrainer):
    """Runs the function on workers that form torch's default process group."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: dict[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: dict[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        validation_config: Any = None,
        metadata: dict[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        if torch_config is not None:
            check_type("torch_config", torch_config, TorchConfig)
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            backend_config=torch_config or TorchConfig(),
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            resume_from_checkpoint=resume_from_checkpoint,
            metadata=metadata,
            validation_config=validation_config,
        )
