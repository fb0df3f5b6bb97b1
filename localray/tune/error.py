"""Where Ray keeps `TuneError`."""

from localray.tune.errors import TuneError

__all__ = ["TuneError"]
