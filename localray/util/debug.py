"""Lets a library say something once, however often it has reason to."""

from collections.abc import Hashable

from localray.core.clock import now

__all__ = ["disable_log_once_globally", "enable_periodic_logging", "log_once", "reset_log_once"]

_PERIOD = 60  # Seconds.
_MOST_KEYS = 100_000

_seen: dict[Hashable, float] = {}  # When each key last gave True.
_is_disabled = _is_periodic = False


def log_once(key: Hashable) -> bool:
    """Whether this process asks about this key for the first time."""
    if _is_disabled or (key in _seen and not (_is_periodic and now() > _seen[key] + _PERIOD)):
        return False
    if len(_seen) >= _MOST_KEYS:
        _seen.clear()
    _seen[key] = now()
    return True


def reset_log_once(key: Hashable) -> None:
    """Have `log_once` take this key for a new one."""
    _seen.pop(key, None)


def disable_log_once_globally() -> None:
    """Have `log_once` give False from now on, in this process."""
    global _is_disabled
    _is_disabled = True


def enable_periodic_logging() -> None:
    """Have `log_once` give True again for a key after a minute, in this process."""
    global _is_periodic
    _is_periodic = True
