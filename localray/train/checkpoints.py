"""How checkpoints are handed in, and how they are listed."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from localray.training.checkpoint import Checkpoint


class CheckpointUploadMode(Enum):
    """Whether `report` copies a checkpoint to storage on a thread, at once, or not at all."""

    ASYNC = "ASYNC"
    SYNC = "SYNC"
    NO_UPLOAD = "NO_UPLOAD"

    def default_delete_local_checkpoint_after_upload(self) -> bool:
        """True for ASYNC, since the caller cannot know when the directory is free."""
        return self is CheckpointUploadMode.ASYNC


class CheckpointConsistencyMode(Enum):
    """Both mean the same, because Train validates no checkpoints."""

    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


class ReportedCheckpointStatus(Enum):
    """A checkpoint is listed only once it is in storage."""

    COMMITTED = "COMMITTED"


class ReportedCheckpoint(NamedTuple):
    """A checkpoint in storage, and the metrics that came with it."""

    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: ReportedCheckpointStatus = ReportedCheckpointStatus.COMMITTED
