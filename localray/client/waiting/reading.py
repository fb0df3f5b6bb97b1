"""Turns what entries and calls hold into Python values, and waits for blobs that must be remade."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from localray.client import errors
from localray.client.control import ControlClient
from localray.client.objects.serializer import LOST, NO_ARGUMENTS, Serializer
from localray.client.objects.store import Store
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.client.waiting.lending import CpuLender
from localray.exceptions import GetTimeoutError, ObjectLostError, RayError
from localray.protocol.messages import Recover, Whereabouts
from localray.protocol.values import Blob, Failure, Payload, Value, blob_of


class InputLost(Exception):
    """No node has one of a call's inputs."""


class Reader:
    def __init__(
        self,
        control: ControlClient,
        objects: ObjectTable,
        store: Store,
        serializer: Serializer,
        lender: CpuLender,
    ) -> None:
        self._control = control
        self._objects = objects
        self._store = store
        self._serializer = serializer
        self._lender = lender

    def unpack(
        self,
        payload: Payload,
        deadline: float | None = None,
        *,
        recover: bool = True,
        writable: bool = False,
    ) -> Any:
        while (value := self._serializer.unpack(payload, deadline, writable)) is LOST:
            if not (recover and (blob := blob_of(payload))):
                raise InputLost
            replacement = self._recover(blob, deadline)
            if isinstance(replacement, Failure):
                raise errors.build(replacement, self.unpack)
            payload = replacement or payload
        return value

    def unpack_arguments(
        self, payload: Payload, inputs: Sequence[Payload], recover: bool, writable: bool
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        if payload == NO_ARGUMENTS:
            return (), {}
        args, kwargs, slots = self.unpack(payload, writable=writable)
        for slot, value in zip(slots, inputs, strict=True) if slots else ():
            holder = args if type(slot) is int else kwargs
            holder[slot] = self.unpack(value, recover=recover, writable=writable)
        return args, kwargs or {}

    def open(self, entry: Entry, deadline: float | None = None) -> Any:
        """Return the entry's value, or raise its error."""
        value = entry.value
        if value is None:
            raise GetTimeoutError("Get timed out: some object(s) not ready.")
        if isinstance(value, Failure):
            self._objects.mark_read(entry)
            raise errors.build(value, self.unpack)
        try:
            return pickle.loads(value) if type(value) is bytes else self.unpack(value, deadline)
        except ObjectLostError as error:
            error.object_ref_hex = entry.id.hex()
            raise
        except RayError:
            raise
        except Exception as error:
            raise errors.unreadable(error) from None

    def _recover(self, blob: Blob, deadline: float | None) -> Value | None:
        """Wait for what replaces a lost blob. None if there is a copy after all."""
        control, waiter = self._control, object()

        def start(finish: Callable[[Any], object]) -> None:
            control.connection.request(
                Recover(blob.id), finish, lambda: finish(self._control.failure)
            )

        lends = self._lender.lend(waiter)
        try:
            found: Whereabouts = self._control.block(start, deadline)
        finally:
            if lends:
                self._lender.take_back(waiter)
        return found.replacement
