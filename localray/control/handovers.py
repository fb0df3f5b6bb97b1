"""Has other nodes copy the blobs that only draining nodes have."""

from functools import partial

from localray.control.blobs import Blob, Blobs
from localray.control.records import Node
from localray.protocol.messages import TakeCopy

_AT_ONCE = 16  # Copies under way to each node, so that its own readers still get their turn.


class Handovers:
    def __init__(self, blobs: Blobs, takers: dict[bytes, Node]) -> None:
        self._blobs = blobs
        self._takers = takers
        self._wanted: list[Blob] = []
        self._under_way: dict[Node, set[Blob]] = {}
        self._failed: set[Node] = set()  # These get no more until the next round.

    def only_copies(self, node: Node) -> list[Blob]:
        return [blob for blob in self._blobs.stored_on(node) if _is_endangered(blob)]

    def begin_round(self, wanted: list[Blob]) -> None:
        self._wanted = wanted
        self._failed.clear()
        self._go_on()

    def _go_on(self) -> None:
        while self._wanted and (taker := self._least_busy()):
            blob = self._wanted.pop()
            is_taken = any(blob in blobs for blobs in self._under_way.values())
            if blob.id in self._blobs.all and _is_endangered(blob) and not is_taken:
                self._under_way.setdefault(taker, set()).add(blob)
                done = partial(self._on_done, taker, blob)
                taker.peer.request(TakeCopy(blob.id, blob.sizes), done, partial(done, False))

    def _least_busy(self) -> Node | None:
        def load(node: Node) -> tuple[int, int]:
            return len(self._under_way.get(node, ())), len(self._blobs.stored_on(node))

        takers = (node for node in self._takers.values() if node not in self._failed)
        taker = min(takers, key=load, default=None)
        return taker if taker and load(taker)[0] < _AT_ONCE else None

    def _on_done(self, taker: Node, blob: Blob, has_copy: bool) -> None:
        self._under_way[taker].remove(blob)
        if not self._under_way[taker]:
            del self._under_way[taker]
        if not has_copy and blob.id in self._blobs.all:
            self._failed.add(taker)
            self._wanted.append(blob)
        self._go_on()


def _is_endangered(blob: Blob) -> bool:
    return bool(blob.nodes) and all(node.drain for node in blob.nodes)
