"""Control's table of shared objects and blobs."""

from localray.protocol.messages.base import Message, Request
from localray.protocol.values import Record, Value


class Publish(Message):
    """Client to control, when a ref is first pickled. The client becomes a holder."""

    id: bytes
    value: Value | None  # None while its task is unfinished.
    is_creator: bool = True  # Otherwise it has a copy, which came with a call.


class Resolve(Message):
    """Submitter to control, and control to each client that fetches the object."""

    id: bytes
    value: Value


class Fetch(Request[None]):
    """Client to control. Those that are ready are resolved before the answer."""

    ids: list[bytes]


class AddBlob(Message):
    """Announces a blob: from its writer, or from the caller whose result it is.

    The client becomes a holder. Nothing waits for this, since readers go by the blob's descriptor.
    """

    id: bytes
    sizes: tuple[int, ...]  # As in its descriptor.
    node: bytes


class Origin(Message):
    """Client to control: what it knows of how a blob came to be."""

    blob: bytes
    object: bytes
    site: str
    can_rebuild: bool


class Whereabouts(Record):
    nodes: list[bytes]
    replacement: Value | None = None  # If no copy is left: the rebuilt value, or the loss.


class Recover(Request[Whereabouts]):
    """Client to control. For a lost blob, the answer waits for its task to run again."""

    blob: bytes
    node: bytes = b""  # Where the asker last knew it to be.


class FindCopies(Request[list[list[bytes]]]):
    """Client to control: the nodes that have each blob now."""

    blobs: list[bytes]


class Rebuild(Message):
    """Control to the client that can. It answers with a Resolve for the blob's id."""

    blob: bytes
    newly_lost: list[bytes]  # Those that it can rebuild, and that were lost since its last order.


class FindRebuilds(Request[list[tuple[bytes, str]]]):
    """Actor to control, and on to the client that is rebuilding a blob for which it waits.

    The answer has the id and the concurrency group of each call that the actor must run for that.
    """

    blob: bytes
    actor: bytes


class NoCopy(Message):
    """Daemon to control, when it was asked for a blob that it does not have."""

    id: bytes


class Weigh(Request[int]):
    """Client to control: how many bytes a hold on this object keeps alive."""

    id: bytes


class ForgetLineage(Message):
    """Control to the client that could have rebuilt a blob, when the blob is freed."""

    blob: bytes


class LoseBlob(Request[None]):
    """Client to control, as a fault: delete every copy."""

    blob: bytes


class Hold(Message):
    """Client to control, when it has unpickled a ref."""

    id: bytes
    for_job: bool = False  # It was pickled behind our back, so nobody will say when it is done.


class Release(Message):
    """Client to control, when its last ref is gone."""

    id: bytes


class Escrow(Request[None]):
    """Worker to control, before it replies: keep these alive for the caller."""

    caller: bytes
    call: bytes
    ids: list[bytes]
    attempt: int = 0


class Abandon(Message):
    """Caller to control, when its link to an actor is cut: keep nothing for this attempt.

    The actor lives on and may yet ask for an escrow, which nobody would settle.
    """

    call: bytes
    worker: bytes
    attempt: int


class Settle(Message):
    """Caller to control, once it holds the escrowed ids itself or the attempt has failed."""

    call: bytes
    worker: bytes


class Sync(Request[None]):
    """The answer proves that all earlier messages on this connection were handled."""
