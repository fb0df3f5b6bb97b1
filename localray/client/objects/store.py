"""What a client needs of an object store, wherever that is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from localray.client.refs import Entry
from localray.protocol.values import Blob

if TYPE_CHECKING:
    from localray.store.arena import Part


class Store(Protocol):
    def write(self, parts: Sequence[Part], sizes: Sequence[int]) -> tuple[Blob, Entry]: ...

    def read(self, blob: Blob, deadline: float | None) -> list[memoryview] | None:
        """None if no node has it. The deadline is for a blob that is on another node."""

    def close(self) -> None: ...

    def abandon(self) -> None:
        """In a forked child: drop the parent's descriptors."""
