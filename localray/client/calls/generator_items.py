"""The items of a generator call, at its caller. On the reactor's thread, except where noted.

A call's result 0 says how it ended, and its items are the results from 1 on. The worker sends
each as it is yielded. A later attempt starts from the first again: its items are new to the
reader only past the last one received, and before that they replace those that were lost.
"""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from localray.client.control import ControlClient
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry, ObjectRef, ref_to, restore_entry, result_id
from localray.protocol.messages import STRETCH, UNLIMITED, AskRoom, SettleItems, Yielded
from localray.protocol.specs import CallOptions
from localray.protocol.values import Failure, Packed, Value, inline_size

R = TypeVar("R", covariant=True)

END = b"end of the stream"  # In place of an item's value. It is no pickle.

_MOST_UNREAD, _MOST_UNREAD_BYTES = 1_000_000, 2**30
_FEWER = Failure("ObjectReconstructionFailedError", "Run again, its generator yielded fewer items.")


class GeneratorItems:
    def __init__(
        self, control: ControlClient, objects: ObjectTable, call: bytes, options: CallOptions
    ) -> None:
        self.call = call
        # Never empty: the last entry is for the item still to come, or else it holds END.
        # A reader's thread removes the first, once that has a value.
        self.unread = deque([Entry(result_id(call, 1), objects)])
        self.is_held_up = False  # By backpressure. Then a reader must ask for `grant_room`.
        self.wanted: dict[int, Entry] = {}  # Items to be made again, by index.
        self._control = control
        self._reactor = control.reactor
        self._objects = objects
        self._window = options.backpressure
        self.is_dynamic = options.yields == "dynamic"
        self._has_reader = True
        self._is_closed = False  # It has ended, or been told to.
        self._received = 0
        self._position = 0  # The latest index of this attempt.
        self._sender = b""  # The worker of this attempt, from its first item to its reply.
        self._asks: list[AskRoom] = []
        self._item_size = 0.0  # A moving average.
        self._was_full = False

    def will_pass(self, index: int) -> bool:
        return not self._is_closed and self._position < index

    def on_yielded(self, item: Yielded, sender: bytes) -> Entry | None:
        """Returns the item's entry, unless nobody wants it."""
        index, entry = item.index, None
        self._position, self._sender = index, sender
        self._item_size += (inline_size(item.value) - self._item_size) / 1024
        if index > self._received and self._has_reader:
            self._received, entry = index, self.unread[-1]
            self.unread.append(Entry(result_id(self.call, index + 1), self._objects))
        elif self.wanted:
            entry = self.wanted.pop(index, None)
        if entry is not None:
            self._objects.resolve(entry, item.value)
        return entry

    def on_reply(self) -> None:
        self._sender = b""

    def on_worker_lost(self, worker: bytes) -> None:
        """It may have put items in escrow that never arrived."""
        self._sender = b""
        self._reactor.call_soon(self._control.send, SettleItems(self.call, worker))

    def rewind(self) -> bool:
        """The call is about to be sent again. Returns whether it had yielded anything."""
        if self._sender:
            self.on_worker_lost(self._sender)
        for ask in self._asks[:]:  # The last attempt may live on, paused, behind a broken link.
            self._answer(ask, 0)
        if not self._position:
            return False
        self._position = 0
        if self.is_dynamic:  # Nobody has seen its items, so all can come from one attempt.
            self.unread = deque([Entry(result_id(self.call, 1), self._objects)])
            self._received = 0
        return True

    def outcome(self, value: Value, *, cancelled: bool) -> Value:
        """What result 0 becomes. For a dynamic call that is its items, with any error last."""
        if cancelled and isinstance(value, Failure):
            # As in Ray, the reader's next ref is the error. That must hold once result 0 is ready.
            self._discard_unread()
        if not self.is_dynamic or cancelled:
            return value
        items = list(self.unread)
        if not isinstance(value, Failure):
            items.pop()
        elif value.kind == "RayTaskError":
            self._objects.resolve(items[-1], value)
        else:
            return value
        self._objects.publish_now(items)
        self.unread.append(Entry(b"", self._objects))  # For END, as the error has the last.
        description = pickle.dumps(_DynamicItems(self.call, len(items)))
        return Packed((description,), refs=tuple(entry.id for entry in items))

    def end(self, value: Value) -> None:
        """Call once result 0 has this value."""
        objects, self._is_closed = self._objects, True
        self._end_reading()
        while self.wanted:
            entry = self.wanted.popitem()[1]
            objects.resolve(entry, value if isinstance(value, Failure) else _FEWER)
            objects.mark_read(entry)
        self.grant_room()

    def on_dropped(self) -> None:
        """Nobody can read it any more. As in Ray, the generator runs on to its end."""
        self._has_reader = False
        self._discard_unread()
        self._end_reading()  # Another thread may have been waiting when the reader was closed.
        self.grant_room()

    def on_ask(self, ask: AskRoom) -> None:
        self._asks.append(ask)
        self._reactor.live_finalizers += 1  # The answer may hang on a dropped reader.
        # Set the flag before counting unread items. A reader takes its item before it reads the
        # flag, so one of the two always sees that there is room.
        self.is_held_up |= ask.yielded < UNLIMITED
        self.grant_room()

    def grant_room(self) -> None:
        for ask in self._asks[:]:
            room = 0 if self._is_closed and not self.wanted else self._room(ask.yielded)
            if room == 0 or room > ask.yielded:
                self._answer(ask, room)
        self.is_held_up = any(ask.yielded < UNLIMITED for ask in self._asks)

    def _answer(self, ask: AskRoom, room: int) -> None:
        self._asks.remove(ask)
        self._reactor.live_finalizers -= 1
        self._control.reply(ask, room)

    def _end_reading(self) -> None:
        if self.unread[-1].value is None:
            self._objects.resolve(self.unread[-1], END)

    def _room(self, yielded: int) -> int:
        """How many items the generator may yield in all, or 0 if it should stop."""
        if self._has_reader and self._window:
            return self._received - (len(self.unread) - 1) + self._window
        if yielded == UNLIMITED or (yielded >= self._received and self._is_full()):
            return yielded
        return yielded + STRETCH

    def _is_full(self) -> bool:
        count = 0 if self.is_dynamic else len(self.unread) - 1
        is_full = count > _MOST_UNREAD or count * self._item_size > _MOST_UNREAD_BYTES
        if is_full and not self._was_full:
            self._was_full = True
            self._objects.notify(
                f"A generator is paused until some of its {count:,} unread items have been read."
            )
        return is_full

    def _discard_unread(self) -> None:
        """The last entry first moves to the front, so that no reader gets an item after a gap."""
        self.unread.rotate()
        with suppress(IndexError):  # A reader may take the item that it has already seen.
            while True:
                del self.unread[1]


class Replay(GeneratorItems):
    """A run that only remakes lost items. It stops after the last of those."""

    def __init__(self, control: ControlClient, objects: ObjectTable, call: bytes) -> None:
        super().__init__(control, objects, call, CallOptions())
        self._has_reader = False

    def _room(self, yielded: int) -> int:
        last = max(self.wanted, default=0)
        self._is_closed |= last <= yielded
        return last if last > yielded else 0


class DynamicObjectRefGenerator(Generic[R]):
    """The value of a call with `num_returns="dynamic"`: the refs of what it yielded.

    It gives each ref once, and then lets go of it. It can be passed to tasks.
    """

    __module__ = "localray"

    def __init__(self, refs: Iterable[ObjectRef[R]]) -> None:
        self._refs = deque(refs)

    def __iter__(self) -> Iterator[ObjectRef[R]]:
        while self._refs:
            yield self._refs.popleft()

    def __len__(self) -> int:
        return len(self._refs)


class _DynamicItems:
    """Unpickles as a dynamic call's value. Its size does not grow with the number of items."""

    def __init__(self, call: bytes, count: int) -> None:
        self._arguments = call, count

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_items, self._arguments


def _restore_items(call: bytes, count: int) -> DynamicObjectRefGenerator[Any]:
    ids = (result_id(call, index) for index in range(1, count + 1))
    return DynamicObjectRefGenerator(map(ref_to, map(restore_entry, ids)))
