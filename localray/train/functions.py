"""What a training function calls. In a Tune trial, `report` and `get_context` are Tune's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from localray.train.checkpoints import (
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ReportedCheckpoint,
)
from localray.train.errors import refuse_unsupported
from localray.training import session as trials
from localray.training.checkpoint import Checkpoint

if TYPE_CHECKING:
    from localray.train.context import TrainContext
    from localray.train.preemption import PreemptionInfo
    from localray.train.worker.session import TrainSession

_SYNC = CheckpointUploadMode.SYNC


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = _SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: Callable[[Checkpoint, str], Checkpoint] | None = None,
    validation: Any = False,
) -> None:
    """Hand in metrics, and perhaps a checkpoint. Without one, this never waits for another rank.

    The files that the ranks hand in with their n-th report become one checkpoint.
    `checkpoint_upload_fn(checkpoint, name)` stores the files itself, and returns where they are.
    """
    if (
        checkpoint_dir_name is None
        and delete_local_checkpoint_after_upload is None
        and checkpoint_upload_fn is None
        and checkpoint_upload_mode is _SYNC
        and not validation
    ):
        trials.report(metrics, checkpoint=checkpoint)  # A worker's session hears of it too.
        return
    refuse_unsupported("validation", validation, "Validate in the training function.")
    if (session := _current()) is None:
        raise ValueError("Only a trainer's worker can choose how report() stores a checkpoint.")
    session.report_with_options(
        metrics,
        checkpoint,
        checkpoint_dir_name,
        checkpoint_upload_mode,
        delete_local_checkpoint_after_upload,
        checkpoint_upload_fn,
    )


def get_context() -> TrainContext:
    """This worker's ranks. A Tune trial, or code that no trainer runs, is a world of one."""
    return trials.get_context()  # type: ignore[return-value]


def get_dataset_shard(
    dataset_name: str | None = None, state_dict: dict[str, Any] | None = None
) -> Any:
    """This worker's DataIterator over one of the trainer's `datasets`, or None if there are none.

    Given what its `state_dict()` returned, the next pass goes on after the batches that were read.
    """
    session = _current()
    return session.shard(dataset_name, state_dict) if session else None


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED,
    timeout_s: float | None = None,
) -> list[ReportedCheckpoint]:
    """The kept checkpoints, oldest first, or worst first if they have a score attribute.

    It waits at most `timeout_s` for those under way.
    """
    CheckpointConsistencyMode(consistency_mode)
    return worker_session("get_all_reported_checkpoints").all_checkpoints(timeout_s)


def get_preemption_info() -> PreemptionInfo | None:
    """None, unless a worker's node drains or the job was given notice. Then report a checkpoint.

    Like `barrier`, it waits for all ranks. They all get the same answer.
    """
    return worker_session("get_preemption_info").preemption_info()


def worker_session(caller: str) -> TrainSession:
    if (session := _current()) is None:
        raise RuntimeError(
            f"`{caller}` cannot be used outside of a Ray Train training function. Pass the "
            "function to a trainer. With ScalingConfig(num_workers=0), it runs in this process."
        )
    return session


def _current() -> TrainSession | None:
    """Return this worker's session, if it is Train's.

    It is recognised by an attribute, so that a trial of Tune need not import the class.
    """
    session = trials.current()
    return session if hasattr(session, "report_with_options") else None  # type: ignore[return-value]
