"""Runs a flow. `scheduler` decides, `pipeline` acts on that, and `worker` is what the tasks do."""

from localray.data.execution.resources import capacity
from localray.data.execution.run import execute

__all__ = ["capacity", "execute"]
