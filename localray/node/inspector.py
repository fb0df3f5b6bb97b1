"""Answers control's questions about a node. See `protocol/messages/inspection.py`."""

from collections.abc import Callable
from typing import TypeVar

from localray.core.background import Background
from localray.node import stack_dumps, usage
from localray.node.logs import LogFiles
from localray.node.troubles import Troubles
from localray.protocol import messages as m
from localray.protocol.peer import Peer
from localray.protocol.specs import NodeSpec
from localray.store.store import Store
from localray.transport.reactor import Reactor

R = TypeVar("R")

_FAILED = "could not answer a question about itself"


class Inspector:
    def __init__(
        self,
        reactor: Reactor,
        node: NodeSpec,
        directory: bytes,
        control: Peer,
        store: Store,
        troubles: Troubles,
    ) -> None:
        self._files = LogFiles(node.log_directory)
        self._reactor = reactor
        self._node = node
        self._control = control
        self._store = store
        self._troubles = troubles
        self._thread = Background("inspector")
        self._directory = directory
        self._pids: dict[bytes, int] = {}

    def on_report(self, message: m.Message) -> None:
        match message:
            case m.WorkerStarted(id, pid):
                self._pids[id] = pid
            case m.WorkerExited(id):
                self._pids.pop(id, None)
                stack_dumps.forget(self._directory, id)

    def handle(self, message: m.Message) -> None:
        """Control stops waiting for an answer after a while, so a failure need not send one."""
        with self._troubles.surviving(_FAILED):
            self._handle(message)

    def close(self, timeout: float) -> None:
        self._thread.close(timeout)

    def _handle(self, message: m.Message) -> None:
        match message:
            case m.MeasureNodes():
                store = self._store.usage()
                self._answer_in_background(message, lambda: [usage.measure(self._node, store)])
            case m.ListLogs():
                self._answer_in_background(message, lambda: self._listing(self._files.sizes()))
            case m.ReadLog(_, name, offset):
                self._answer_in_background(message, lambda: [self._files.read(name, offset)])
            case m.ForceStacks(workers):
                pids = {id: self._pids[id] for id in workers if id in self._pids}
                self._answer_in_background(
                    message, lambda: stack_dumps.force(self._directory, pids)
                )
            case m.ListPins():
                pins = [m.Pinned(self._node.id, *pin) for pin in self._store.pins()]
                self._control.reply(message, pins)

    def _listing(self, sizes: dict[str, int]) -> list[m.LogInfo]:
        return [m.LogInfo(self._node.id, name, size) for name, size in sorted(sizes.items())]

    def _answer_in_background(
        self, request: m.Request[list[R]], find: Callable[[], list[R]]
    ) -> None:
        def answer() -> None:
            found = []
            with self._troubles.surviving(_FAILED):
                found = find()
            self._reactor.call_soon(self._control.reply, request, found)

        self._thread.submit(answer)
