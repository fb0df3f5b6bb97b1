"""Which nodes have each blob, and what becomes of one that none has any more.

A lost blob is never remade under its id, since a second run may give other bytes. Its record in
the reference table is resolved instead, to a replacement: the new value, or the error.
"""

from collections import Counter
from collections.abc import Callable, Iterable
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
    def __init__(self, size: int, node: Node) -> None:
        self.size = size
        self.nodes = [node]  # Invariant: all are alive.
        self.loss = ""  # How the last copy went.
        self.object = b""
        self.site = ""  # Where its ref was made, if that was recorded.
        self.rebuilder: ClientRecord | None = None
        self.is_rebuilding = False

    def on_node_lost(self, node: Node) -> None:
        if node in self.nodes:
            self.nodes.remove(node)
            self.loss = f"node {node.describe()} died"


class Blobs:
    def __init__(self, references: ReferenceTable) -> None:
        self.all: dict[bytes, Blob] = {}
        self._references = references
        self._lineages: Counter[ClientRecord] = Counter()

    def add(self, announcer: ClientRecord, id: bytes, size: int, node: Node) -> None:
        self.all[id] = Blob(size, node)
        if not node.alive:  # Its announcer can outlive it.
            self.all[id].on_node_lost(node)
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
        elif node.alive and node not in self.all[id].nodes:
            self.all[id].nodes.append(node)

    def set_origin(self, client: ClientRecord, origin: Origin) -> None:
        blob = self.all.get(origin.blob)
        if blob:
            blob.object, blob.site = origin.object, origin.site
        if origin.can_rebuild and blob:
            blob.rebuilder = client
            self._lineages[client] += 1
        elif origin.can_rebuild:
            client.send(ForgetLineage(origin.blob))

    def holds_lineage(self, client: ClientRecord | None) -> bool:
        return client in self._lineages

    def locate(self, id: bytes) -> list[Node]:
        return [node for node in self.all[id].nodes if node.alive] if id in self.all else []

    def recover(self, id: bytes, answer: Callable[[Whereabouts], object]) -> None:
        if nodes := self.locate(id):
            answer(Whereabouts([node.id for node in nodes]))
            return
        blob = self.all.get(id)
        if blob and not blob.is_rebuilding:
            blob.is_rebuilding = True
            if blob.rebuilder and not blob.rebuilder.gone:
                blob.rebuilder.send(Rebuild(id))
            elif blob.rebuilder:
                self._give_up_with_owner(id)
            else:
                self.replace(id, Failure("ObjectReconstructionFailedError", _NO_LINEAGE))
        self._references.watch(id, lambda value: answer(Whereabouts([], value)))

    def replace(self, id: bytes, value: Value) -> None:
        blob = self.all[id]
        if blob.nodes:
            return
        blob.is_rebuilding = True
        if isinstance(value, Failure) and value.kind.startswith(("ObjectRecon", "OwnerDied")):
            site = f" Its ref was created at: {blob.site}." if blob.site else ""
            explanation = f"All copies of it are lost, because {blob.loss}. {value.message}{site}"
            value = Failure(value.kind, explanation, facts={"object": blob.object})
        self._references.resolve(id, value)

    def lose(self, id: bytes) -> None:
        if blob := self.all.get(id):
            for node in blob.nodes:
                node.peer.send(Free(id))
            blob.nodes, blob.loss = [], "a test deleted them"

    def on_node_lost(self, node: Node) -> None:
        for blob in self.all.values():
            blob.on_node_lost(node)

    def forget(self, client: ClientRecord) -> None:
        if self._lineages.pop(client, 0):
            for id, blob in list(self.all.items()):
                if blob.rebuilder is client and blob.is_rebuilding and id in self.all:
                    self._give_up_with_owner(id)

    def _give_up_with_owner(self, id: bytes) -> None:
        reason = "The process that submitted its task, and knew how to run it again, has ended."
        self.replace(id, Failure("OwnerDiedError", reason))

    def _free(self, id: bytes) -> None:
        blob = self.all.pop(id)
        for node in blob.nodes:
            node.peer.send(Free(id))
        if blob.rebuilder in self._lineages:
            assert blob.rebuilder
            blob.rebuilder.send(ForgetLineage(id))
            self._lineages[blob.rebuilder] -= 1
            if not self._lineages[blob.rebuilder]:
                del self._lineages[blob.rebuilder]
