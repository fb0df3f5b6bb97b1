"""The items of a generator call, at its caller. On the reactor's thread, except where noted.

A call's result 0 says how it ended, and its items are the results from 1 on. The worker sends
each as it is yielded. A later attempt starts from the first again: its items are new to the
reader only past the last one received, and before that they replace those that were lost.
"""

from __future__ import annotations

import pickle
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from localray.client.generators import END, DynamicObjectRefGenerator
from localray.client.refs import Entry, ref_to, restore_entry, result_id
from localray.protocol.messages import STRETCH, UNLIMITED, AskRoom, Settle, SettleItems, Yielded
from localray.protocol.specs import CallOptions
from localray.protocol.values import Failure, Packed, Value, contents, inline_size

if TYPE_CHECKING:
    from localray.client.client import Client
    from localray.client.tasks import Task

_MOST_UNREAD, _MOST_UNREAD_BYTES = 1_000_000, 2**30
_FEWER = Failure("ObjectReconstructionFailedError", "Run again, its generator yielded fewer items.")


class GeneratorItems:
    def __init__(self, client: Client, call: bytes, options: CallOptions) -> None:
        self.call = call
        # Never empty: the last entry is for the item still to come, or else it holds END.
        # A reader's thread removes the first, once that has a value.
        self.unread = deque([Entry(result_id(call, 1), client)])
        self.is_held_up = False  # By backpressure. Then a reader must ask for `grant_room`.
        self.wanted: dict[int, Entry] = {}  # Items to be made again, by index.
        self._client = client
        self._window = options.backpressure
        self._is_dynamic = options.yields == "dynamic"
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

    def on_yielded(self, task: Task, item: Yielded, sender: bytes) -> None:
        client, index, entry = self._client, item.index, None
        self._position, self._sender = index, sender
        self._item_size += (inline_size(item.value) - self._item_size) / 1024
        if index > self._received and self._has_reader:
            self._received, entry = index, self.unread[-1]
            self.unread.append(Entry(result_id(self.call, index + 1), client))
        elif self.wanted:
            entry = self.wanted.pop(index, None)
        if entry is not None:
            client.objects.resolve(entry, item.value)
        if type(item.value) is not bytes:
            if entry is not None:
                client.lineage.on_yielded(task, index, entry)
            settle(client, item, sender)

    def on_reply(self) -> None:
        self._sender = b""

    def on_worker_lost(self, worker: bytes) -> None:
        """It may have put items in escrow that never arrived."""
        self._sender = b""
        self._client.reactor.call_soon(self._client.control.send, SettleItems(self.call, worker))

    def rewind(self, task: Task) -> None:
        """The call is about to be sent again."""
        if self._sender:
            self.on_worker_lost(self._sender)
        if not self._position:
            return
        self._position = 0
        if self._is_dynamic:  # Nobody has seen its items, so all can come from one attempt.
            self.unread = deque([Entry(result_id(self.call, 1), self._client)])
            self._received, task.recipe = 0, None
        else:
            self._client.lineage.on_rewound(task)

    def outcome(self, task: Task, value: Value) -> Value:
        """What result 0 becomes. For a dynamic call that is its items, with any error last."""
        if not self._is_dynamic or task.cancelled:
            return value
        items = list(self.unread)
        if not isinstance(value, Failure):
            items.pop()
        elif value.kind == "RayTaskError":
            self._client.objects.resolve(items[-1], value)
        else:
            return value
        self._client.objects.publish_now(items)
        self.unread.append(Entry(b"", self._client))  # For END, as the error has the last.
        description = pickle.dumps(_DynamicItems(self.call, len(items)))
        return Packed((description,), refs=tuple(entry.id for entry in items))

    def end(self, value: Value, *, cancelled: bool = False) -> None:
        """Call once result 0 has this value."""
        objects, self._is_closed = self._client.objects, True
        if cancelled and isinstance(value, Failure):
            self._discard_unread()  # As in Ray, the reader's next ref is the error.
        objects.resolve(self.unread[-1], END)
        while self.wanted:
            entry = self.wanted.popitem()[1]
            objects.resolve(entry, value if isinstance(value, Failure) else _FEWER)
            objects.mark_read(entry)
        self.grant_room()

    def on_dropped(self) -> None:
        """Nobody can read it any more. As in Ray, the generator runs on to its end."""
        self._has_reader = False
        self._discard_unread()
        self.grant_room()

    def on_ask(self, ask: AskRoom) -> None:
        self._asks.append(ask)
        self._client.reactor.live_finalizers += 1  # The answer may hang on a dropped reader.
        self.is_held_up |= ask.yielded < UNLIMITED  # Before we count: a reader does the reverse.
        self.grant_room()

    def grant_room(self) -> None:
        for ask in self._asks[:]:
            room = 0 if self._is_closed and not self.wanted else self._room(ask.yielded)
            if room == 0 or room > ask.yielded:
                self._asks.remove(ask)
                self._client.reactor.live_finalizers -= 1
                self._client.control.reply(ask, room)
        self.is_held_up = any(ask.yielded < UNLIMITED for ask in self._asks)

    def _room(self, yielded: int) -> int:
        """How many items the generator may yield in all, or 0 if it should stop."""
        if self._has_reader and self._window:
            return self._received - (len(self.unread) - 1) + self._window
        if yielded == UNLIMITED or (yielded >= self._received and self._is_full()):
            return yielded
        return yielded + STRETCH

    def _is_full(self) -> bool:
        count = 0 if self._is_dynamic else len(self.unread) - 1
        is_full = count > _MOST_UNREAD or count * self._item_size > _MOST_UNREAD_BYTES
        if is_full and not self._was_full:
            self._was_full = True
            self._client.console.notify(
                f"A generator is paused until some of its {count:,} unread items have been read."
            )
        return is_full

    def _discard_unread(self) -> None:
        for entry in list(self.unread)[:-1]:
            with suppress(ValueError):  # A reader has just taken it.
                self.unread.remove(entry)


class Replay(GeneratorItems):
    """A run that only remakes lost items. It stops after the last of those."""

    def __init__(self, client: Client, call: bytes) -> None:
        super().__init__(client, call, CallOptions())
        self._has_reader = False

    def _room(self, yielded: int) -> int:
        last = max(self.wanted, default=0)
        self._is_closed |= last <= yielded
        return last if last > yielded else 0


def settle(client: Client, item: Yielded, sender: bytes) -> None:
    if contents(item.value):
        # Through the queue, so that it follows the holds that `resolve` has put there.
        client.reactor.call_soon(
            client.control.send, Settle(result_id(item.id, item.index), sender)
        )


class _DynamicItems:
    """Unpickles as a dynamic call's value. Its size does not grow with the number of items."""

    def __init__(self, call: bytes, count: int) -> None:
        self._arguments = call, count

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_items, self._arguments


def _restore_items(call: bytes, count: int) -> DynamicObjectRefGenerator[Any]:
    ids = (result_id(call, index) for index in range(1, count + 1))
    return DynamicObjectRefGenerator(map(ref_to, map(restore_entry, ids)))
