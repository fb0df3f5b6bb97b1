"""Where Ray keeps `Trial`."""

from localray.tune.trial import Trial

__all__ = ["Trial"]
