"""What a client needs of an object store, wherever that is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from localray.client.refs import Entry
from localray.protocol.values import Blob

if TYPE_CHECKING:
    from localray.store.arena import Part

# For each blob's id: a block of memory that pins it, None if no node has it, or a Failure.
Blocks = dict[bytes, Any]
Recipient = tuple[bytes, bytes]  # The caller that a result is for, and the id of its call.


class Writer(Protocol):
    def write(
        self, parts: Sequence[Part], sizes: Sequence[int], recipient: Recipient | None
    ) -> tuple[Blob, Entry | None]:
        """The entry keeps the blob alive. There is none if the recipient is to announce it."""


class Store(Writer, Protocol):
    def peek(self, blobs: Sequence[Blob]) -> Blocks:
        """Those of the blobs that can be read without any wait."""

    def load(self, blobs: Sequence[Blob], deadline: float | None) -> Blocks:
        """Fetch all of them together. Raises GetTimeoutError at the deadline."""

    def load_soon(self, blobs: Sequence[Blob], done: Callable[[Blocks], object]) -> None:
        """From the reactor's thread, on which `done` runs too."""

    def release_dropped(self) -> None:
        """Unpin now what this process has stopped reading, which otherwise takes a moment."""

    def keep_pins_after_close(self) -> None:
        """Call while the reactor runs, so that the arrays in use stay intact after `close`."""

    def close(self) -> None: ...

    def abandon(self) -> None:
        """In a forked child: drop the parent's descriptors."""
