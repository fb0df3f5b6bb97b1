"""Where Ray keeps `TuneError`."""

from localray.training.errors import TuneError

__all__ = ["TuneError"]
