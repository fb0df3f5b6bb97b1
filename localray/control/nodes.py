"""Which nodes there are, and which of them are alive."""

from collections.abc import Callable

from localray.control.records import Node
from localray.core.clock import Clock
from localray.core.config import Config
from localray.protocol.specs import NodeInfo

_PAUSE = 1.0  # A gap of this many seconds between ticks means that control itself was stopped.
_TIME_TO_END = 1.0  # Seconds for a node that is cut off to end itself, before its work is moved.


class Nodes:
    def __init__(self, config: Config, clock: Clock, on_lost: Callable[[Node, bool], None]) -> None:
        self.all: dict[bytes, Node] = {}  # This includes dead nodes. The head comes first.
        self._clock = clock
        self._on_lost = on_lost  # Its second argument says whether the end was announced.
        self._grace = config.health_check_initial_delay_ms / 1000
        self._config = config
        self._last_heard: dict[Node, float] = {}  # When each living node was last heard from.
        self._last_tick = clock()
        self._waiters: dict[tuple[bytes, bool], list[Callable[[NodeInfo], object]]] = {}

    def add(self, node: Node) -> None:
        self.all[node.id] = node
        self._last_heard[node] = self._clock() + self._grace
        self._notify_waiters(node, dead=False)

    def when(self, id: bytes, dead: bool, callback: Callable[[NodeInfo], object]) -> None:
        node = self.all.get(id)
        if node and not (dead and node.alive):
            callback(node.info)
        else:
            self._waiters.setdefault((id, dead), []).append(callback)

    def on_heartbeat(self, id: bytes) -> bool:
        """Returns whether the node still counts as alive."""
        node = self.all.get(id)
        if node and node.alive:
            self._last_heard[node] = max(self._last_heard[node], self._clock())
        return node is None or node.alive  # An unknown node has yet to join.

    def end(self, node: Node, because: str, *, announced: bool) -> None:
        """A node that sees its connection close ends itself, so it cannot come back to life."""
        if node.alive:
            node.info.death = because
            del self._last_heard[node]
            node.peer.close()
            self._on_lost(node, announced)
            self._notify_waiters(node, dead=True)

    def tick(self) -> None:
        moment = self._clock()
        pause, self._last_tick = moment - self._last_tick, moment
        local_timeout = self._config.health_timeout
        remote_timeout = self._config.cutoff + _TIME_TO_END
        if pause > _PAUSE:  # Control was stopped, as in a laptop's sleep, so no node is to blame.
            self._last_heard = {node: heard + pause for node, heard in self._last_heard.items()}
            return
        for node in [
            node for node, heard in self._last_heard.items() if moment - heard > local_timeout
        ]:
            timeout = remote_timeout if node.peer.is_remote else local_timeout
            if node.alive and moment - self._last_heard[node] > timeout:
                self.end(node, f"it was silent for {timeout:g} seconds", announced=False)

    def _notify_waiters(self, node: Node, *, dead: bool) -> None:
        for callback in self._waiters.pop((node.id, dead), ()):
            callback(node.info)
