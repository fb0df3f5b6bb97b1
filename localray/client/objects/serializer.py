"""Turns values into payloads and back. It runs user code, so never on the reactor's thread."""

from __future__ import annotations

import copy
import pickle
from typing import Any, NoReturn

from localray.client import errors
from localray.client.objects import culprits, pickling
from localray.client.objects.formats.buffers import Part
from localray.client.objects.pickling import (
    PLAIN,
    PROTOCOL,
    ArgumentPickler,
    ValuePickler,
    extend_import_path,
)
from localray.client.objects.store import Blocks, Recipient, Writer
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry, ObjectRef
from localray.protocol.values import INLINE_LIMIT, Failure, Packed, PathEntry, Payload
from localray.shipping.importability import Importability

NO_ARGUMENTS = b""
_FEW = 100
_SHORT = 200  # Characters.
_SMALL = PLAIN - {str, bytes}  # Whatever their value.

Keeps = tuple[Entry, ...]  # A payload is valid for as long as someone holds these.


LOST = object()  # In place of a value whose blob no node has.


class InStore:
    """A value that goes to the store however small it is. Readers get the value itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "in_store() marks a whole value that is returned, yielded or given to put(). It cannot "
            "be an argument, or sit inside another value."
        )


class Serializer:
    def __init__(self, objects: ObjectTable, writer: Writer, import_path: list[bytes]) -> None:
        self.modules = Importability(import_path)
        self._objects = objects
        self._writer = writer

    def writing_to(self, writer: Writer) -> Serializer:
        """One that stores large values in another way."""
        twin = copy.copy(self)
        twin._writer = writer
        return twin

    def pack(
        self, value: object, what: str, name: str, recipient: Recipient | None = None
    ) -> tuple[Payload, Keeps]:
        """`what` describes the value, and `name` starts a path into it, should it fail."""
        if type(value) in _SMALL or _is_small_and_plain(value):
            return pickle.dumps(value, PROTOCOL), ()
        must_store = False
        if type(value) is InStore:
            value, must_store = value.value, True
        if parts := pickling.dump_plain_arrays(value):
            return self._place(parts, (), (), recipient, must_store)
        pickler = ValuePickler(self.modules)
        try:
            pickler.dump(value)
        except Exception as error:
            raise culprits.explain(error, what, {name: value}) from error
        return self.finish(pickler, recipient, must_store)

    def pack_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], callee: str
    ) -> tuple[Payload, Keeps, Keeps]:
        """Also returns the refs among the arguments, whose values travel separately."""
        if not kwargs:
            if not args:
                return NO_ARGUMENTS, (), ()
            if _SMALL.issuperset(map(type, args)) or all(map(_is_small_and_plain, args)):
                data = pickle.dumps((args, None, ()), PROTOCOL)
                if len(data) < INLINE_LIMIT:
                    return data, (), ()

        positional, named = list(args), dict(kwargs)
        slots: list[int | str] = []
        inputs = []
        is_plain = True
        for holder, items in ((positional, enumerate(args)), (named, kwargs.items())):
            for slot, value in items:
                if type(value) is ObjectRef:
                    slots.append(slot)
                    inputs.append(value._entry)
                    holder[slot] = None  # type: ignore[index]
                elif is_plain:
                    is_plain = _is_small_and_plain(value)
        if is_plain:
            data = pickle.dumps((positional, named, slots), PROTOCOL)
            if len(data) < INLINE_LIMIT:
                return data, (), tuple(inputs)
        pickler = ArgumentPickler(self.modules, self._objects)
        try:
            pickler.dump((positional, named, slots))
        except Exception as error:
            parts = {f"args[{index}]": value for index, value in enumerate(positional)} | named
            raise culprits.explain(error, f"an argument of {callee}", parts) from error
        return *self.finish(pickler), tuple(inputs)

    def finish(
        self, pickler: ValuePickler, recipient: Recipient | None = None, must_store: bool = False
    ) -> tuple[Payload, Keeps]:
        """Share the refs that it met, and put a large value in the store."""
        keeps, paths = tuple(pickler.entries), tuple(pickler.paths)
        return self._place(pickler.parts, keeps, paths, recipient, must_store)

    def _place(
        self,
        parts: list[Part],
        keeps: Keeps,
        paths: tuple[PathEntry, ...],
        recipient: Recipient | None,
        must_store: bool,
    ) -> tuple[Payload, Keeps]:
        limit = 0 if must_store else INLINE_LIMIT
        sizes = [sum(map(len, part)) for part in parts]
        if len(parts) == 1 and not (keeps or paths) and sizes[0] < limit:
            return b"".join(parts[0]), ()

        self._objects.share(keeps)
        packed = Packed(None, None, tuple(entry.id for entry in keeps), paths)
        if sum(sizes) < limit:
            packed.parts = tuple(map(b"".join, parts))
            return packed, keeps
        packed.blob, entry = self._writer.write(parts, sizes, recipient)
        return packed, (*keeps, entry) if entry else keeps


def unpack(payload: Payload, blocks: Blocks, writable: bool) -> Any:
    """The value, or LOST. If the payload has a blob, that must be among the blocks."""
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    if payload.paths:
        extend_import_path(payload.paths)
    if not (blob := payload.blob):
        return pickling.loads(payload.parts or (), writable=writable)
    if (block := blocks[blob.id]) is None:
        return LOST
    if type(block) is Failure:
        raise errors.build(block)
    from localray.store import arena

    return pickling.loads(arena.split(block, blob.sizes), writable=writable)


def _is_small_and_plain(value: Any) -> bool:
    cls = type(value)
    if cls is tuple or cls is list:
        return len(value) <= _FEW and (
            _SMALL.issuperset(map(type, value))
            or all(type(v) in _SMALL or (type(v) is str and len(v) <= _SHORT) for v in value)
        )
    return cls in PLAIN and not ((cls is str or cls is bytes) and len(value) > INLINE_LIMIT // 4)
