"""Which nodes there are, and which of them are alive."""

from collections.abc import Callable

from localray.control.records import Node
from localray.core.clock import Clock
from localray.core.config import Config
from localray.protocol.specs import NodeInfo

_PAUSE = 1.0  # Seconds between two ticks that mean that we ourselves were stopped.
_TIME_TO_END = 1.0  # For a node that is cut off to end itself, before its work is moved.


class Nodes:
    def __init__(self, config: Config, clock: Clock, on_lost: Callable[[Node, bool], None]) -> None:
        self.all: dict[bytes, Node] = {}  # Dead ones too. The head comes first.
        self._clock = clock
        self._on_lost = on_lost  # Also told whether the end was announced.
        self._grace = config.health_check_initial_delay_ms / 1000
        self._config = config
        self._heard: dict[Node, float] = {}  # Of the living.
        self._last_tick = clock()
        self._waiters: dict[tuple[bytes, bool], list[Callable[[NodeInfo], object]]] = {}

    def add(self, node: Node) -> None:
        self.all[node.id] = node
        self._heard[node] = self._clock() + self._grace
        self._tell(node, dead=False)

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
            self._heard[node] = max(self._heard[node], self._clock())
        return node is None or node.alive  # An unknown one has yet to join.

    def end(self, node: Node, because: str, *, announced: bool) -> None:
        """A node that sees its connection close ends itself, so the dead stay dead."""
        if node.alive:
            node.info.death = because
            del self._heard[node]
            node.peer.close()
            self._on_lost(node, announced)
            self._tell(node, dead=True)

    def tick(self) -> None:
        moment = self._clock()
        pause, self._last_tick = moment - self._last_tick, moment
        near, far = self._config.health_timeout, self._config.cutoff + _TIME_TO_END
        if pause > _PAUSE:  # A laptop's sleep, say. The silence was ours.
            self._heard = {node: heard + pause for node, heard in self._heard.items()}
            return
        for node in [node for node, heard in self._heard.items() if moment - heard > near]:
            patience = far if node.peer.is_remote else near
            if node.alive and moment - self._heard[node] > patience:
                self.end(node, f"it was silent for {patience:g} seconds", announced=False)

    def _tell(self, node: Node, *, dead: bool) -> None:
        for callback in self._waiters.pop((node.id, dead), ()):
            callback(node.info)
