"""Tells the drivers what has gone wrong in a daemon, since nobody reads its log in time."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from localray.core import shortages
from localray.core.clock import now
from localray.core.text import printable
from localray.protocol.messages import Notice
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

_QUIET = 60.0  # Seconds for which the same trouble is not reported again.


class Troubles:
    """Any thread may report one."""

    def __init__(self, reactor: Reactor, control: Connection, node_address: str) -> None:
        self._reactor = reactor
        self._control = control
        self._subject = f"The node at {node_address}"
        self._recent: dict[str, float] = {}  # When each was last reported.

    def report(self, what: str, why: str) -> None:
        """`what` continues a sentence about the node, and is one of a few constant texts."""
        if now() > self._recent.get(what, -_QUIET) + _QUIET:
            self._recent[what] = now()
            self._reactor.call_soon(self._control.send, self._log(what, why))

    def report_last(self, error: Exception) -> None:
        """From the reactor's thread, once the reactor has stopped for good."""
        if not self._control.closed:
            self._control.send_now([self._log("has to end", _describe(error))], None)

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Report an exception and go on. This is only for work that leaves no state half done."""
        try:
            yield
        except Exception as error:
            self.report(what, _describe(error))

    def _log(self, what: str, why: str) -> Notice:
        text = printable(f"{self._subject} {what}. {why}")
        print(text, file=sys.stderr)
        return Notice(text)


def _describe(error: Exception) -> str:
    if cause := shortages.cause(error):
        return f"{cause}."
    return f"localray has a bug.\n{''.join(traceback.format_exception(error))}"
