"""Which nodes there are, and which of them are alive."""

import itertools
from collections.abc import Callable

from localray.control.recent import Recent, footprint
from localray.control.records import Node
from localray.control.waiters import Waiters
from localray.core.clock import Clock
from localray.core.config import Config
from localray.protocol.peer import Peer
from localray.protocol.specs import NodeInfo

_PAUSE = 1.0  # A gap of this many seconds between ticks means that control itself was stopped.
_TIME_TO_END = 1.0  # Seconds for a node that is cut off to end itself, before its work is moved.
_DEAD_KEPT = 1000

# Programs written for Ray look for these words, however the node has died.
_MISSED = "the detector has missed too many heartbeats from it."
_BY_SILENCE = f"It has been marked dead because {_MISSED}"
_AT_ONCE = f"It has been marked dead at once, without waiting until {_MISSED}"


class Nodes:
    def __init__(
        self,
        config: Config,
        clock: Clock,
        on_lost: Callable[[Node, str], None],
        on_forgotten: Callable[[Node], None],
    ) -> None:
        self.all: dict[bytes, Node] = {}  # The head comes first. The latest dead ones are here too.
        self.numbers = itertools.count()
        self.waiters: Waiters[tuple[bytes, bool], Callable[[NodeInfo], object]] = Waiters()
        # Says how a node's daemon exited, such as "was killed by SIGKILL", if that can be known.
        self.describe_exit: Callable[[NodeInfo], str] = lambda _: ""
        self._dead: Recent[bytes, Node] = Recent(_DEAD_KEPT)
        self._on_forgotten = on_forgotten
        self._clock = clock
        self._on_lost = on_lost  # Its second argument says how an unplanned end was noticed.
        self._grace = config.health_check_initial_delay_ms / 1000
        self._config = config
        self._last_heard: dict[Node, float] = {}  # When each living node was last heard from.
        self._last_tick = clock()

    def add(self, node: Node) -> None:
        self.all[node.id] = node
        self._last_heard[node] = self._clock() + self._grace
        self._notify_waiters(node, dead=False)

    def find(self, id: bytes) -> Node:
        """A node that has joined, or a stand-in if it died too long ago."""
        if node := self.all.get(id):
            return node
        info = NodeInfo(id, "unknown", 0, "", 0, b"", (), [], False, {}, death="it ended long ago")
        return Node(info, next(iter(self.all.values())).peer, -1)  # Its peer is never used.

    def when(
        self, id: bytes, dead: bool, asker: Peer, callback: Callable[[NodeInfo], object]
    ) -> None:
        """This replaces the asker's last wait, which it must have given up."""
        self.waiters.forget(asker)
        node = self.all.get(id)
        if node and not (dead and node.alive):
            callback(node.info)
        else:
            self.waiters.add((id, dead), asker, callback)

    def on_heartbeat(self, id: bytes) -> bool:
        """Returns whether the node still counts as alive."""
        node = self.all.get(id)
        if node and node.alive:
            self._last_heard[node] = max(self._last_heard[node], self._clock())
        return node is None or node.alive  # An unknown node has yet to join.

    def on_hung_up(self, node: Node) -> None:
        if not node.alive:
            return
        if how := self.describe_exit(node.info):
            self.end(node, f"its daemon {how}", _AT_ONCE)
        elif node.peer.is_remote:
            self.end(node, "its daemon was killed or has crashed, or its link has broken", _AT_ONCE)
        else:
            self.end(node, "its daemon was killed or has crashed", _AT_ONCE)

    def end(self, node: Node, because: str, noticed: str = "") -> None:
        """A node that sees its connection close ends itself, so it cannot come back to life."""
        if not node.alive:
            return
        node.info.death = because
        del self._last_heard[node]
        node.peer.close()
        self._on_lost(node, noticed)
        self._notify_waiters(node, dead=True)
        if node.number:  # The head is never forgotten.
            for forgotten in self._dead.add(node.id, node, footprint(node.info)):
                del self.all[forgotten.id]
                self._on_forgotten(forgotten)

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
                self.end(node, f"it was silent for {timeout:g} seconds", _BY_SILENCE)

    def _notify_waiters(self, node: Node, *, dead: bool) -> None:
        for callback in self.waiters.pop((node.id, dead)):
            callback(node.info)
