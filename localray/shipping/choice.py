"""Chooses how a module's code reaches a worker. docs/reference/environments.md has the table."""

from enum import Enum, auto


class Way(Enum):
    IN_PLACE = auto()  # The worker is a thread of the sender's process. See `same_code.py`.
    BY_VALUE = auto()  # The code travels inside each pickle that needs it.
    # In the other three ways a pickle holds only a name, which the worker imports.
    PACKAGE = auto()  # From the job's `working_dir` or `py_modules`, which its node has unpacked.
    PROJECT = auto()  # From the source that the driver sent to control. See `project.py`.
    IMPORT_PATH = auto()  # From the directories of the driver's import path.


def choose(
    *,
    shares_process: bool = False,
    is_importable: bool = True,
    has_packages: bool = False,
    shares_host: bool = True,
) -> Way:
    """The sender knows the first two facts, and a starting worker the last two."""
    if shares_process:
        return Way.IN_PLACE
    if not is_importable:
        return Way.BY_VALUE
    if has_packages:
        return Way.PACKAGE
    return Way.IMPORT_PATH if shares_host else Way.PROJECT
