"""Faults to inject and conditions to wait on, for tests. The fixtures are in `plugin`.

Every run of pytest imports this package, so it loads its names on first use.
"""

from typing import TYPE_CHECKING

from localray.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from localray.core.additions import PortabilityWarning
    from localray.testing.conditions import wait_until_dead, wait_until_running
    from localray.testing.faults import delay_messages, kill_worker, lose_object
    from localray.testing.waiting import Gate, wait_until
else:

    def __getattr__(name):
        return lazy_attribute(__name__, name, _SOURCES, "")

    def __dir__():
        return __all__


_SOURCES = {
    "localray.core.additions": "PortabilityWarning",
    "localray.testing.conditions": "wait_until_dead wait_until_running",
    "localray.testing.faults": "delay_messages kill_worker lose_object",
    "localray.testing.waiting": "Gate wait_until",
}

__all__ = [
    "Gate",
    "PortabilityWarning",
    "delay_messages",
    "kill_worker",
    "lose_object",
    "wait_until",
    "wait_until_dead",
    "wait_until_running",
]
