"""The names under which many Tune scripts import Tune's own things. Ray Train is not here."""

from localray.tune.checkpoint import Checkpoint
from localray.tune.config import CheckpointConfig, FailureConfig, RunConfig
from localray.tune.trainable.session import get_checkpoint, get_context, report

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "RunConfig",
    "get_checkpoint",
    "get_context",
    "report",
]
