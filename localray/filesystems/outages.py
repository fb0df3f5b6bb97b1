"""Waiting for remote storage to come back."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from localray.core.owners import process_state
from localray.filesystems.files import is_disk_full

T = TypeVar("T")

_logger = logging.getLogger("localray.tune")

_PATIENCE = 300.0  # Seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_LASTING = (
    FileNotFoundError,
    ImportError,
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    PermissionError,
    TypeError,
    ValueError,
)


def may_pass(error: BaseException) -> bool:
    """Each store has errors of its own for an outage, so this names those that are none."""
    is_denied = "ACCESS_DENIED" in str(error)  # pyarrow raises a plain OSError for it.
    return not (isinstance(error, _LASTING) or is_denied or is_disk_full(error))


def outlast(action: Callable[[], T], place: object) -> T:
    """Repeat an action until it works, or until it has failed for five minutes."""
    deadline, pause = None, _FIRST_PAUSE
    while True:
        try:
            return action()
        except Exception as error:
            if not may_pass(error) or (deadline and time.monotonic() > deadline):
                raise
            if deadline is None:
                deadline = time.monotonic() + _PATIENCE
                _logger.warning("Cannot use %s (%s). Trying for %d s.", place, error, _PATIENCE)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def become_patient() -> None:
    """Have this process outlast outages, since it would lose its work by failing."""
    process_state()[__name__] = True


def is_patient() -> bool:
    return __name__ in process_state()
