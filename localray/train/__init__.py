"""The names under which many Tune scripts import Tune's own things. Ray Train is not here."""

from typing import TYPE_CHECKING

from localray.core.lazy import no_attribute
from localray.tune.checkpoint import Checkpoint
from localray.tune.config import CheckpointConfig, FailureConfig, RunConfig
from localray.tune.trainable.session import get_checkpoint, get_context, report

if TYPE_CHECKING:
    from localray.tune.analysis.result import Result
else:

    def __getattr__(name):  # Trials import this package, and have no use for the analysis.
        if name == "Result":
            from localray.tune import Result

            return Result
        raise no_attribute(__name__, name)


__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "Result",
    "RunConfig",
    "get_checkpoint",
    "get_context",
    "report",
]
