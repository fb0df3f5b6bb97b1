"""Where Ray keeps `ResultGrid`."""

from localray.tune.analysis.result_grid import ResultGrid

__all__ = ["ResultGrid"]
