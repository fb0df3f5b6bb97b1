"""`ray.data._internal.execution.interfaces`."""

from localray.data import ExecutionOptions, ExecutionResources
from localray.data.datasource.datasink import TaskContext

__all__ = ["ExecutionOptions", "ExecutionResources", "TaskContext"]

__path__: list[str] = []  # In Ray it is a package, and a module below it is the home of two names.
