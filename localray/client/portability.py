"""The portability check: warns when a program leans on something that Ray lacks.

Workers and control tell the driver what they find, and the driver warns if the check is on there.
"""

from __future__ import annotations

import sys
import warnings
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

from localray.client import current
from localray.core import additions
from localray.core.additions import PortabilityWarning

if TYPE_CHECKING:
    from localray.client.client import Client

# While this is set, the check is on, and findings from other processes wait here for their reader.
inbox: deque[str] | None = None

_relayed: set[str] = set()  # By this worker.
_MOST_RELAYED = 256
_PUBLIC_CALLS = tuple(
    f"localray.{name}" for name in ("actor", "api", "calls.", "remote_function", "runtime_context")
)


def note(addition: str) -> None:
    """Call at the top of an addition. A call from localray's own code does not count."""
    if not _is_ours(sys._getframe(2).f_globals):
        _report(additions.describe(addition))


def note_refused(usage: str) -> None:
    """Call from the public calls or their checks. A use by localray's libraries does not count."""
    if not _user_of_the_public_calls().startswith("localray."):
        _report(additions.describe(usage))


def note_indirect(usage: str) -> None:
    """For a use that reaches us through the standard library, which our own libraries avoid."""
    _report(additions.describe(usage))


def note_text(text: str, only_direct: bool) -> None:
    """For `util.note_unportable`, whose caller is the addition."""
    if not (only_direct and _is_ours(sys._getframe(3).f_globals)):
        _report(text)


def note_option(name: str) -> None:
    """Our libraries pass these on from their users, except for Serve, which sets them itself."""
    addition = f"the option {name}"
    if addition not in additions.LOCAL_ONLY:
        return
    if not _user_of_the_public_calls().startswith("localray.serve."):
        _report(additions.describe(addition))


def note_settings(settings: object) -> None:
    """`load_config` refuses a `_system_config` that is no mapping."""
    for name in additions.SETTINGS:
        if isinstance(settings, Mapping) and name in settings:
            _report(additions.describe(f"the setting {name}"))


def listen(client: Client) -> None:
    """Have a driver hear what its workers and control find."""
    from localray.protocol.messages import Unportable

    client.control.handle(Unportable, lambda finding: _on_finding(client, finding.text))


def _on_finding(client: Client, text: str) -> None:
    """From the reactor's thread."""
    if inbox is not None:
        inbox.append(text)
    elif additions.is_checking():
        client.console.warn(PortabilityWarning(text))


def _report(text: str) -> None:
    client = current.client
    if client and client.context.is_worker:
        from localray.protocol.messages import Unportable

        if text not in _relayed and len(_relayed) < _MOST_RELAYED:
            _relayed.add(text)
            client.objects.tell(Unportable(f"In a task or an actor: {text}"))
    elif inbox is not None or additions.is_checking():
        frame, level = sys._getframe(), 1
        while frame.f_back and _is_ours(frame.f_globals):
            frame, level = frame.f_back, level + 1
        warnings.warn(text, PortabilityWarning, stacklevel=level)


def _user_of_the_public_calls() -> str:
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PUBLIC_CALLS):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _is_ours(namespace: dict[str, object]) -> bool:
    return str(namespace.get("__name__")).startswith("localray.")
