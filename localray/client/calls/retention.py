"""Counts the bytes that lineage alone keeps alive. All of this runs on the reactor's thread.

A recipe needs its task's function and arguments. While the program holds one of those too, lineage
adds nothing to its cost, however large it is. So a recipe holds a *twin* in place of the original,
and the twin is counted from the moment that the original is collected. Recipes share their twins,
so nothing counts twice.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from localray.client.calls.functions import Function
from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.core.ids import OBJECT_ID_SIZE
from localray.protocol.messages import Weigh
from localray.protocol.values import Value, blob_to_read, inline_size
from localray.transport.reactor import Finalizer

_OVERHEAD = 500  # Bytes that a twin takes besides its value.


class Retained:
    """An entry or a function that recipes need."""

    __slots__ = ("twin", "original", "size", "is_counted", "parts", "users")

    def __init__(self, original: Entry | Function, twin: Entry | Function, size: int) -> None:
        self.twin: Any = twin
        self.original = weakref.ref(original)
        self.size = size
        self.is_counted = False
        self.parts: list[Retained] = []  # What it contains.
        self.users: dict[Hashable, None] = {}  # Recipes' accounts, and whatever contains it.


class Retention:
    def __init__(
        self, control: ControlClient, objects: ObjectTable, on_counted: Callable[[Retained], object]
    ) -> None:
        self.size = 0
        self._control = control
        self._reactor = control.reactor
        self._objects = objects
        self._on_counted = on_counted
        # By original. Its collection pops the item, whose finalizer then tells the reactor. That
        # runs no Python code, in which an interrupt could land.
        self._uncounted: dict[weakref.ref[Any], tuple[Retained, Finalizer]] = {}

    def retain(
        self, user: Hashable, originals: Iterable[Entry | Function], container: Value | None = None
    ) -> list[Retained]:
        """A blob's entry does not know its size, which is in the value that contains it."""
        unfilled: list[tuple[Retained, Any]] = []
        retained = self._find(user, originals, container, unfilled)
        for outer, original in unfilled:  # It grows as we go: objects nest to any depth.
            inner = (entry for entry in original.keeps if isinstance(entry, Entry))
            outer.parts = self._find(outer, inner, _value_of(original), unfilled)
            outer.twin.keeps = tuple(part.twin for part in outer.parts)
        return retained

    def release(self, user: Hashable, retained: Iterable[Retained]) -> None:
        uses = [(user, item) for item in retained]
        for user, item in uses:
            if user not in item.users:
                continue  # It was used twice.
            del item.users[user]
            if not item.users:
                uses += [(item, part) for part in item.parts]
                self.size -= item.size if item.is_counted else 0
                item.twin, item.parts = None, []
                if original := item.original():
                    del self._uncounted[weakref.ref(original)]

    def final_users(self, item: Retained) -> list[Hashable]:
        """Those who retained it, or something that contains it."""
        users, seen = list(item.users), set(item.users)
        for user in users:
            if isinstance(user, Retained):
                users += [outer for outer in user.users if outer not in seen]
                seen.update(user.users)
        return [user for user in users if not isinstance(user, Retained)]

    def _find(
        self,
        user: Hashable,
        originals: Iterable[Entry | Function],
        container: Value | None,
        unfilled: list[tuple[Retained, Any]],
    ) -> list[Retained]:
        found = []
        for original in originals:
            if known := self._uncounted.get(weakref.ref(original)):
                item = known[0]
                if isinstance(original, Entry):  # It may have been private when its twin was made.
                    self._objects.hold_if_shared(original, item.twin)
            else:
                item = self._make(original, container)
                key = weakref.ref(original, self._uncounted.pop)
                self._uncounted[key] = item, Finalizer(self._reactor, self._on_dropped, item)
                unfilled.append((item, original))
            item.users[user] = None
            found.append(item)
        return found

    def _make(self, original: Entry | Function, container: Value | None) -> Retained:
        size = _OVERHEAD + inline_size(_value_of(original))
        if isinstance(original, Function):
            return Retained(original, copy.copy(original), size)
        if (blob := blob_to_read(container)) and blob.id == original.id:
            size += sum(blob.sizes)
        return Retained(original, self._objects.twin_of(original), size)

    def _on_dropped(self, item: Retained) -> None:
        if not item.users:
            return
        twin = item.twin
        if isinstance(twin, Entry) and twin.value is None and len(twin.id) == OBJECT_ID_SIZE:
            # This process had not seen the object's value.
            self._control.request(Weigh(twin.id), partial(self._count, item))
        else:
            self._count(item, 0)

    def _count(self, item: Retained, unseen: int) -> None:
        if item.users:
            item.size, item.is_counted = item.size + unseen, True
            self.size += item.size
            self._on_counted(item)


def _value_of(original: Entry | Function) -> Value | None:
    return original.definition.function if isinstance(original, Function) else original.value
