"""Which nodes have each blob, and what becomes of one that none has any more.

A lost blob is never remade under its id, since a second run may give other bytes. Its record in
the reference table is resolved instead, to a replacement: the new value, or the error.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial

from localray.control.records import ClientRecord, Node
from localray.control.references import ReferenceTable
from localray.protocol.messages import (
    Audit,
    FindUnfinished,
    ForgetLineage,
    Free,
    Origin,
    Rebuild,
    Whereabouts,
)
from localray.protocol.values import Failure, Value

_NO_LINEAGE = (
    "It cannot be made again: it came from put(), or from a call without retries "
    "(max_retries, max_task_retries)."
)


class Blob:
    def __init__(self, id: bytes, sizes: tuple[int, ...]) -> None:
        self.id = id
        self.sizes = sizes
        self.nodes: list[Node] = []
        self.loss = ""  # How the last copy went.
        self.object = b""
        self.site = ""  # Where its ref was made, if that was recorded.
        self.rebuilder: ClientRecord | None = None
        self.is_rebuilding = False

    @property
    def size(self) -> int:
        return sum(self.sizes)


class _Lineage:
    """The blobs that one client can rebuild."""

    def __init__(self) -> None:
        self.blobs: dict[bytes, Blob] = {}
        self.newly_lost: dict[bytes, None] = {}  # The client hears of these with its next order.


class Blobs:
    def __init__(self, references: ReferenceTable) -> None:
        self.all: dict[bytes, Blob] = {}
        self._references = references
        self._stored: dict[Node, dict[bytes, Blob]] = {}  # Invariant: it mirrors `Blob.nodes`.
        self._lineages: dict[ClientRecord, _Lineage] = {}

    def add(self, announcer: ClientRecord, id: bytes, sizes: tuple[int, ...], node: Node) -> None:
        blob = self.all[id] = Blob(id, sizes)
        if node.alive:
            self._add_node(blob, node)
        else:  # Its announcer can outlive it.
            blob.loss = _death_of(node)
        self._references.add(id, announcer, partial(self._free, id))

    def audit(self, node: Node, request: Audit, announcer: ClientRecord | None) -> None:
        """Free those of a node's blobs that will never be announced."""
        unknown = {id: call for id, call in request.calls.items() if id not in self.all}

        def decide(unfinished: Iterable[bytes] = ()) -> None:
            calls, in_doubt = set(unfinished), []
            for id, call in unknown.items():
                if call in calls:
                    in_doubt.append(id)
                elif id not in self.all:  # Its announcement may have come before this answer.
                    node.peer.send(Free(id))
            node.peer.reply(request, in_doubt)

        if unknown and announcer:
            announcer.peer.request(FindUnfinished(list(unknown.values())), decide, decide)
        else:
            decide()

    def add_copy(self, id: bytes, node: Node) -> None:
        if id not in self.all or not self.all[id].nodes:
            node.peer.send(Free(id))  # It was freed or replaced meanwhile, or not yet announced.
        elif node.alive and id not in self._stored.get(node, ()):
            self._add_node(self.all[id], node)

    def drop_copy(self, id: bytes, node: Node) -> None:
        """A node was asked for a blob, and does not have it."""
        if blob := self._stored.get(node, {}).pop(id, None):
            self._lose_copy(blob, node, f"the store of node {node.describe()} no longer has it")

    def set_origin(self, client: ClientRecord, origin: Origin) -> None:
        blob = self.all.get(origin.blob)
        if blob:
            blob.object, blob.site = origin.object, origin.site
        if origin.can_rebuild and blob:
            blob.rebuilder = client
            if client not in self._lineages:
                self._lineages[client] = _Lineage()
            self._lineages[client].blobs[blob.id] = blob
            self._note_if_lost(blob)
        elif origin.can_rebuild:
            client.send(ForgetLineage(origin.blob))

    def holds_lineage(self, client: ClientRecord | None) -> bool:
        return client in self._lineages

    def rebuilder(self, id: bytes) -> bytes:
        """The id of the client that can make this blob again, or else nothing."""
        blob = self.all.get(id)
        return blob.rebuilder.id if blob and blob.rebuilder else b""

    def weigh(self, id: bytes) -> int:
        """The bytes that a hold on this object keeps alive."""
        sizes = self._references.sizes_within(id)
        return sum(sizes.values()) + sum(self.all[id].size for id in sizes if id in self.all)

    def locate(self, id: bytes) -> list[Node]:
        return [node for node in self.all[id].nodes if node.alive] if id in self.all else []

    def stored_on(self, node: Node) -> Collection[Blob]:
        return self._stored.get(node, {}).values()

    def recover(
        self, id: bytes, answer: Callable[[Whereabouts], object], asker: Hashable = None
    ) -> None:
        """There is no answer once the reference table has released all that `asker` holds."""
        if nodes := self.locate(id):
            answer(Whereabouts([node.id for node in nodes]))
            return
        blob = self.all.get(id)
        if blob and not blob.is_rebuilding:
            blob.is_rebuilding = True
            if blob.rebuilder and (lineage := self._lineages.get(blob.rebuilder)):
                lost, lineage.newly_lost = list(lineage.newly_lost), {}
                blob.rebuilder.send(Rebuild(id, lost))
            elif blob.rebuilder:
                self._give_up_with_owner(id)
            else:
                self.replace(id, Failure("ObjectReconstructionFailedError", _NO_LINEAGE))
        self._references.watch(id, lambda value: answer(Whereabouts([], value)), asker)

    def replace(self, id: bytes, value: Value) -> None:
        blob = self.all[id]
        if blob.nodes:
            return
        blob.is_rebuilding = True
        if blob.rebuilder and (lineage := self._lineages.get(blob.rebuilder)):
            lineage.newly_lost.pop(id, None)
        if isinstance(value, Failure) and value.kind.startswith(("ObjectRecon", "OwnerDied")):
            site = f" Its ref was created at: {blob.site}." if blob.site else ""
            explanation = f"All copies of it are lost, because {blob.loss}. {value.message}{site}"
            value = Failure(value.kind, explanation, facts={"object": blob.object})
        self._references.resolve(id, value)

    def lose(self, id: bytes) -> None:
        for node in self.locate(id):
            node.peer.send(Free(id))
            self._lose_copy(self._stored[node].pop(id), node, "a test deleted them")

    def on_node_lost(self, node: Node) -> None:
        loss = _death_of(node)
        for blob in self._stored.pop(node, {}).values():
            self._lose_copy(blob, node, loss)

    def forget(self, client: ClientRecord) -> None:
        if lineage := self._lineages.pop(client, None):
            for id, blob in lineage.blobs.items():
                if blob.is_rebuilding and id in self.all:
                    self._give_up_with_owner(id)

    def _add_node(self, blob: Blob, node: Node) -> None:
        blob.nodes.append(node)
        self._stored.setdefault(node, {})[blob.id] = blob

    def _lose_copy(self, blob: Blob, node: Node, how: str) -> None:
        blob.nodes.remove(node)
        blob.loss = how
        self._note_if_lost(blob)

    def _note_if_lost(self, blob: Blob) -> None:
        if not blob.nodes and blob.rebuilder and (lineage := self._lineages.get(blob.rebuilder)):
            lineage.newly_lost[blob.id] = None

    def _give_up_with_owner(self, id: bytes) -> None:
        reason = "The process that submitted its task, and knew how to run it again, has ended."
        self.replace(id, Failure("OwnerDiedError", reason))

    def _free(self, id: bytes) -> None:
        blob = self.all.pop(id)
        for node in blob.nodes:
            node.peer.send(Free(id))
            del self._stored[node][id]
        if blob.rebuilder and (lineage := self._lineages.get(blob.rebuilder)):
            blob.rebuilder.send(ForgetLineage(id))
            del lineage.blobs[id]
            lineage.newly_lost.pop(id, None)
            if not lineage.blobs:
                del self._lineages[blob.rebuilder]


def _death_of(node: Node) -> str:
    return f"node {node.describe()} died"
