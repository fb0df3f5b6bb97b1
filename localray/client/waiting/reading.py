"""Turns what entries and calls hold into Python values, and waits for blobs that must be remade."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from localray.client import errors
from localray.client.control import ControlClient
from localray.client.objects import serializer
from localray.client.objects.serializer import LOST, NO_ARGUMENTS
from localray.client.objects.store import Blocks, Store
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.client.waiting.lending import CpuLender
from localray.client.waiting.recoveries import Recoveries, Waiter
from localray.exceptions import GetTimeoutError, ObjectLostError, RayError
from localray.protocol.messages import Whereabouts
from localray.protocol.values import Blob, Failure, Packed, Payload, Value, blob_of, blob_to_read

Loaded = tuple[Value, Blocks]


class InputLost(Exception):
    """No node has one of a call's inputs."""


class Reader:
    def __init__(
        self,
        control: ControlClient,
        objects: ObjectTable,
        store: Store,
        lender: CpuLender,
        recoveries: Recoveries,
    ) -> None:
        self.recoveries = recoveries
        self._control = control
        self._objects = objects
        self._store = store
        self._lender = lender

    # From calling threads

    def load(self, values: Iterable[Value | None], deadline: float | None = None) -> Blocks:
        """Fetch the blobs of all these values together."""
        blobs = [value.blob for value in values if type(value) is Packed and value.blob]
        return self._store.load(blobs, deadline) if blobs else {}

    def unpack(
        self,
        payload: Payload,
        blocks: Blocks | None = None,
        deadline: float | None = None,
        *,
        recover: bool = True,
        writable: bool = False,
    ) -> Any:
        """Unless its blob is among the blocks, and is not lost, this may wait."""
        while True:
            if (blob := blob_of(payload)) and not (blocks and blob.id in blocks):
                blocks = self._store.load([blob], deadline)
            if (value := serializer.unpack(payload, blocks or {}, writable)) is not LOST:
                return value
            if not (recover and blob):
                raise InputLost
            replacement = self._recover(blob, deadline)
            if isinstance(replacement, Failure):
                raise errors.build(replacement, self.unpack)
            payload, blocks = replacement or payload, None

    def unpack_arguments(
        self,
        payload: Payload,
        inputs: Sequence[Payload],
        blocks: Blocks | None,
        recover: bool,
        writable: bool,
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        if payload == NO_ARGUMENTS:
            return (), {}
        if inputs and blocks is None and Packed in map(type, inputs):
            blocks = self.load((payload, *inputs))
        if type(payload) is bytes:
            args, kwargs, slots = pickle.loads(payload)
        else:
            args, kwargs, slots = self.unpack(payload, blocks, writable=writable)
        for slot, value in zip(slots, inputs, strict=True) if slots else ():
            holder = args if type(slot) is int else kwargs
            if type(value) is bytes:
                holder[slot] = pickle.loads(value)
            else:
                holder[slot] = self.unpack(value, blocks, recover=recover, writable=writable)
        return args, kwargs or {}

    def open(
        self,
        entry: Entry,
        value: Value | None,
        blocks: Blocks | None = None,
        deadline: float | None = None,
    ) -> Any:
        """Return the entry's value, or raise its error. `value` is its own, or a replacement."""
        try:
            if type(value) is bytes:
                return pickle.loads(value)
            if value is None:
                raise GetTimeoutError("Get timed out: some object(s) not ready.")
            if isinstance(value, Failure):
                self._objects.mark_read(entry)
                unpack_cause = partial(self.unpack, blocks=blocks, deadline=deadline)
                raise errors.build(value, unpack_cause)
            return self.unpack(value, blocks, deadline)
        except ObjectLostError as error:
            if not isinstance(entry.value, Failure):
                error.object_ref_hex = entry.id.hex()
            raise
        except RayError:
            raise
        except Exception as error:
            raise errors.unreadable(error) from None

    def _recover(self, blob: Blob, deadline: float | None) -> Value | None:
        """Wait for what replaces a lost blob. None if there is a copy after all."""
        with self.recoveries.waiter(blocks_thread=True) as waiter:
            lends = self._lender.lend(waiter)
            try:
                start = partial(self.recoveries.wait, blob, waiter)
                found: Whereabouts = self._control.block(start, deadline)
            finally:
                if lends:
                    self._lender.take_back(waiter)
        return found.replacement

    # From the reactor's thread

    def when_readable(
        self,
        value: Value,
        done: Callable[[Loaded], object],
        *,
        lends: bool = False,
        waiter: Waiter | None = None,
    ) -> None:
        """Call back with a value and blocks that `open` need not wait for. It follows rebuilds."""
        if not (blob := blob_to_read(value)):
            done((value, {}))
            return

        def on_loaded(blocks: Blocks) -> None:
            if blocks[blob.id] is not None:
                done((value, blocks))
            elif isinstance(value, Failure):  # The error itself stands, without its details.
                done((value, {blob.id: Failure("ObjectLostError", "")}))
            else:
                has_lent = lends and self._lender.lend(on_loaded)
                finish = partial(on_recovered, has_lent)
                self.recoveries.wait(blob, waiter or Waiter(), finish)

        def on_recovered(has_lent: bool, found: Whereabouts) -> None:
            if has_lent:
                self._lender.take_back(on_loaded)
            self.when_readable(found.replacement or value, done, lends=lends, waiter=waiter)

        self._store.load_soon([blob], on_loaded)
