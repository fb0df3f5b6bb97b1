"""The names under which older programs import Tune's and Train's settings and results."""

from typing import TYPE_CHECKING

from localray.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from localray.air import session
    from localray.train.config import ScalingConfig
    from localray.tune.analysis.result import Result
    from localray.tune.config import CheckpointConfig, FailureConfig, RunConfig
else:

    def __getattr__(name):  # Trials import this package, and have no use for the analysis.
        return lazy_attribute(__name__, name, _SOURCES, "integrations session")


_SOURCES = {
    "localray.train": "ScalingConfig",
    "localray.tune": "CheckpointConfig FailureConfig Result RunConfig",
}

__all__ = ["CheckpointConfig", "FailureConfig", "Result", "RunConfig", "ScalingConfig", "session"]
