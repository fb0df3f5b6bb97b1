"""User values as they travel. Control and the daemons pass these on and never unpickle them."""

from typing import Any

from msgspec import Struct

from localray.core.masking import Masker

INLINE_LIMIT = 100 * 1024
MOST_INLINE = 2**30  # Of a call's inputs together, or of its results, since they share one frame.
INPUT_FAILED = "InputFailed"  # The task never ran. The cause is the failure of an argument.
CALLER_ENDED = "CallerEnded"  # Only in the history, since nobody is left to read the result.

PathEntry = tuple[bytes, bool]  # Of the import path, and whether it comes after all of the job's.


class Record(Struct, array_like=True, gc=False):
    """Data that travels inside messages. Never part of a cycle, so the collector skips it."""


class Blob(Record):
    """Bytes in the object store. Control counts a blob's holders as it does an object's."""

    id: bytes
    sizes: tuple[int, ...]  # Of the pickle, then of each of its out-of-band buffers.
    node: bytes  # One that had a copy. It is only a hint.
    offset: int = -1  # Where it is in that node's arena, for as long as its stamp is intact there.
    is_announced: bool = True  # If not, the caller who receives it must tell control.
    copies: tuple[bytes, ...] = ()  # Other nodes that have fetched it, for placing tasks.

    def move_to(self, node: bytes) -> None:
        """Forget what was known of its place. An empty `node` makes readers ask control."""
        self.node, self.offset, self.copies = node, -1, ()


class Packed(Record, tag=0):
    """A pickle that needs more than its own bytes."""

    parts: tuple[bytes, ...] | None  # The pickle and its buffers, unless they are in `blob`.
    blob: Blob | None = None
    refs: tuple[bytes, ...] = ()  # The ids of the object refs and actor handles inside.
    paths: tuple[PathEntry, ...] = ()  # Import path entries that the job did not start with.


class Failure(Record, tag=1):
    """An error in place of a value. The reader builds the exception."""

    kind: str  # A class in localray.exceptions, or INPUT_FAILED.
    message: str
    cause: "bytes | Packed | Failure | None" = None
    facts: dict[str, Any] = {}
    exception: str = ""  # The class and the start of the message of what user code has raised.


def for_tools(failure: Failure, masker: Masker | None) -> Failure:
    """Without a job's secrets, nor the pickled exception, which is large and no tool can load."""
    cause = for_tools(failure.cause, masker) if isinstance(failure.cause, Failure) else None
    texts = [failure.message, failure.exception]
    message, exception = masker.data(texts) if masker else texts
    return Failure(failure.kind, message, cause, failure.facts, exception)


Payload = bytes | Packed  # Plain bytes are a whole, self-contained pickle.
Value = bytes | Packed | Failure


def contents(value: Value | None) -> tuple[bytes, ...]:
    """The ids of all that must live as long as this value does."""
    while isinstance(value, Failure):
        value = value.cause
    if not isinstance(value, Packed):
        return ()
    return value.refs if value.blob is None else (*value.refs, value.blob.id)


def blob_of(value: Value | None) -> Blob | None:
    return value.blob if isinstance(value, Packed) else None


def blob_to_read(value: Value | None) -> Blob | None:
    """As `blob_of`, but it also finds the blob of a large exception."""
    while isinstance(value, Failure):
        value = value.cause
    return blob_of(value)


def is_escrowed(value: Value) -> bool:
    """Whether the worker that returns this value has control keep its contents for the caller."""
    if isinstance(value, Packed) and not value.refs:
        return value.blob is not None and value.blob.is_announced
    return bool(contents(value))


def inline_size(value: Value | None) -> int:
    if isinstance(value, bytes):
        return len(value)
    return sum(map(len, value.parts or ())) if isinstance(value, Packed) else 0
