"""Finds the blobs that were written, but that control will never hear of.

A writer may die before its announcement has left. The caller announces a result, so nobody does if
the attempt is lost or the caller dies. Rather than follow each way in which that can happen, the
daemon asks control about every blob that has lasted for a second. Most are freed sooner, and cost
nothing here.
"""

from functools import partial

from localray.protocol.messages import Audit
from localray.protocol.peer import Peer, ignore
from localray.transport.reactor import Reactor

_PERIOD = 1.0


class Auditor:
    def __init__(self, reactor: Reactor, control: Peer) -> None:
        self._reactor = reactor
        self._control = control
        self._unconfirmed: dict[bytes, tuple[bytes, bytes]] = {}  # Each one's announcer and call.
        self._young: list[bytes] = []  # Written since the last round.
        self._due: list[bytes] = []
        self._is_ticking = False

    def add(self, id: bytes, announcer: bytes, call: bytes) -> None:
        self._unconfirmed[id] = announcer, call
        self._young.append(id)
        self._keep_ticking()

    def on_freed(self, id: bytes) -> None:
        self._unconfirmed.pop(id, None)

    def hurry(self) -> bool:
        """Ask about every blob now. Returns whether none was unconfirmed."""
        self._due, self._young = self._due + self._young, []
        self._ask()
        return not self._unconfirmed

    def _keep_ticking(self) -> None:
        if not self._is_ticking and (self._young or self._due):
            self._is_ticking = True
            self._reactor.call_later(_PERIOD, self._tick)

    def _tick(self) -> None:
        self._ask()
        self._due, self._young, self._is_ticking = self._young, [], False
        self._keep_ticking()

    def _ask(self) -> None:
        due, self._due = self._due, []
        # One request for each announcer, so that one which is frozen holds up no other's blobs.
        audits: dict[bytes, dict[bytes, bytes]] = {}
        for id in filter(self._unconfirmed.__contains__, due):
            announcer, call = self._unconfirmed[id]
            audits.setdefault(announcer, {})[id] = call
        for announcer, calls in audits.items():
            self._control.request(Audit(announcer, calls), partial(self._on_answer, calls), ignore)

    def _on_answer(self, asked: dict[bytes, bytes], in_doubt: list[bytes]) -> None:
        for id in asked.keys() - in_doubt:
            self._unconfirmed.pop(id, None)
        self._due += in_doubt
        self._keep_ticking()
