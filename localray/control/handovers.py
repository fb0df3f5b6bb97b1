"""Has other nodes copy the blobs that only draining nodes have."""

from collections.abc import Collection
from functools import partial

from localray.control.blobs import Blob, Blobs
from localray.control.records import Node
from localray.protocol.messages import IsWritten, TakeCopy

_AT_ONCE = 16  # Copies under way to each node, so that its own readers still get their turn.


class Handovers:
    def __init__(self, blobs: Blobs, takers: dict[bytes, Node]) -> None:
        self._blobs = blobs
        self._takers = takers
        self._wanted: list[Blob] = []
        self._with_writers: Collection[Node] = ()
        self._under_way: dict[Node, set[Blob]] = {}
        self._failed: set[Node] = set()  # These get no more until the next round.

    def only_copies(self, node: Node) -> list[Blob]:
        return [blob for blob in self._blobs.stored_on(node) if _is_endangered(blob)]

    def begin_round(self, wanted: list[Blob], with_writers: Collection[Node]) -> None:
        """On the nodes that have a worker or a driver, a blob may still be in the making."""
        self._wanted, self._with_writers = wanted, with_writers
        self._failed.clear()
        self._go_on()

    def _go_on(self) -> None:
        while self._wanted and (taker := self._least_busy()):
            blob = self._wanted.pop()
            is_taken = any(blob in blobs for blobs in self._under_way.values())
            if blob.id in self._blobs.all and _is_endangered(blob) and not is_taken:
                self._under_way.setdefault(taker, set()).add(blob)
                checked = partial(self._on_checked, taker, blob)
                if (source := blob.nodes[0]) in self._with_writers:
                    source.peer.request(IsWritten(blob.id), checked, partial(checked, False))
                else:
                    checked(True)

    def _on_checked(self, taker: Node, blob: Blob, is_written: bool) -> None:
        """An early pull would copy half a value, or have the blob given up as lost."""
        if is_written and taker.takes_work:
            done = partial(self._on_done, taker, blob)
            taker.peer.request(TakeCopy(blob.id, blob.sizes), done, partial(done, False))
        else:
            self._release(taker, blob)  # The next round tries again.

    def _least_busy(self) -> Node | None:
        def load(node: Node) -> tuple[int, int]:
            return len(self._under_way.get(node, ())), len(self._blobs.stored_on(node))

        takers = (node for node in self._takers.values() if node not in self._failed)
        taker = min(takers, key=load, default=None)
        return taker if taker and load(taker)[0] < _AT_ONCE else None

    def _on_done(self, taker: Node, blob: Blob, has_copy: bool) -> None:
        if not has_copy and blob.id in self._blobs.all:
            self._failed.add(taker)
            self._wanted.append(blob)
        self._release(taker, blob)

    def _release(self, taker: Node, blob: Blob) -> None:
        self._under_way[taker].remove(blob)
        if not self._under_way[taker]:
            del self._under_way[taker]
        self._go_on()


def _is_endangered(blob: Blob) -> bool:
    return bool(blob.nodes) and all(node.drain for node in blob.nodes)
