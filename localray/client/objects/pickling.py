"""cloudpickle, taught about refs, custom serializers, exceptions and unimportable modules."""

from __future__ import annotations

import dataclasses
import io
import marshal
import os
import pickle
import sys
import typing
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from localray.client.objects import formats
from localray.client.objects.formats import closures, definitions, plain_arrays
from localray.client.objects.formats.buffers import Buffers, Part, aligned_copy
from localray.client.refs import Entry, ObjectRef, Table, ref_to, restore_copy, restore_entry
from localray.core import classes, exception_state
from localray.protocol.values import Packed, PathEntry, inline_size
from localray.shipping import same_code
from localray.shipping.importability import Importability

PROTOCOL = 5

# Exact types that plain pickle, several times faster, is known to handle.
PLAIN = frozenset({type(None), bool, int, float, complex, range, str, bytes})

_LARGEST_COPIED, _MOST_COPIED = 2**12, 2**15  # Bytes of one object, and of all in one call.

Convert = Callable[[Any], Any]
serializers: dict[type, tuple[Convert, Convert]] = {}

# Most pickles name one of these, and every process can import them, so no check is needed.
_RESTORERS = frozenset(
    {ref_to, restore_copy, restore_entry, plain_arrays.restore}
    | {closures.create, closures.fill, classes.create, classes.fill}
)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Honours the registered serializers, and keeps code and classes whole."""

    def reducer_override(self, obj: Any) -> Any:
        if pair := serializers.get(type(obj)):
            return pair[1], (pair[0](obj),)
        if type(obj) is CodeType:
            # Newer cloudpickles drop the file name, which tracebacks and debuggers need.
            return marshal.loads, (marshal.dumps(obj),)
        if _is_definition(obj):
            return definitions.reduce(obj)
        if obj is dataclasses.MISSING:  # A copy of it would pass for a field's default.
            return getattr, (dataclasses, "MISSING")
        if sys.version_info >= (3, 14) and type(obj) is typing.ForwardRef:
            return typing.ForwardRef, (obj.__forward_arg__,)  # It holds whole namespaces.
        try:
            reduction = super().reducer_override(obj)
        except Exception:
            if type(obj) is not FunctionType:
                raise
            return closures.reduce(obj, self.globals_ref)  # An annotation cannot be evaluated.
        if reduction is not NotImplemented and len(reduction) > 2 and isinstance(obj, type):
            return classes.reduce(obj, reduction)
        return reduction


def _is_definition(obj: Any) -> bool:
    if type(obj) is FunctionType:
        return obj.__code__ is definitions.DISPATCHING
    return issubclass(type(obj), definitions.KINDS)


class ValuePickler(Pickler):
    """Pickles one value for the runtime, and notes all that must travel with it."""

    def __init__(self, modules: Importability | None = None) -> None:
        pieces: Part = []  # Large strings arrive here whole, without a copy.
        self._buffers = Buffers(pieces)
        self.parts = self._buffers.parts  # The pickle, and then its out-of-band buffers.
        self.entries: list[Entry] = []
        self.paths: dict[PathEntry, None] = {}
        self._modules = modules
        super().__init__(SimpleNamespace(write=pieces.append), PROTOCOL, self._buffers.add)

    def dump(self, obj: Any) -> None:
        super().dump(obj)
        for complete in self._buffers.after_pickling:
            complete()

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is Entry:
            self.entries.append(obj)
            return restore_entry, (obj.id,)
        if cls is FunctionType or cls is ModuleType or issubclass(cls, type):
            return self._reduce_code(obj)
        if (reducer := formats.reducer_for(cls)) and cls not in serializers:
            return reducer(obj, self._buffers)
        if issubclass(cls, definitions.KINDS):
            return self._reduce_definition(obj)
        return super().reducer_override(obj)

    def _reduce_code(self, code: Any) -> Any:
        is_function, is_module = type(code) is FunctionType, type(code) is ModuleType
        if is_function and code in _RESTORERS:
            return NotImplemented
        if is_function and code.__code__ is definitions.DISPATCHING:
            return self._reduce_definition(code)
        if self._modules and self._modules.are_in_place:
            by_name = not is_module and super().reducer_override(code) is NotImplemented
            return NotImplemented if by_name else same_code.reduce(code)
        self._prepare(code.__name__ if is_module else getattr(code, "__module__", None))
        if is_function and closures.has_no_import_path(code) and FunctionType not in serializers:
            return closures.reduce(code, self.globals_ref)
        return super().reducer_override(code)

    def _reduce_definition(self, obj: Any) -> Any:
        if self._modules and self._modules.are_in_place and definitions.has_name(obj):
            return NotImplemented
        self._prepare(getattr(obj, "__module__", None))
        return super().reducer_override(obj)

    def _prepare(self, module: object) -> None:
        if self._modules and isinstance(module, str) and (path := self._modules.prepare(module)):
            self.paths[path] = None


class ArgumentPickler(ValuePickler):
    """Sends the refs of small objects along with their values, so control need not hear of them."""

    def __init__(self, modules: Importability, table: Table) -> None:
        super().__init__(modules)
        self._table = table
        self._room = _MOST_COPIED

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is ObjectRef and (entry := obj._entry).table is self._table:
            value = entry.value
            size = inline_size(value)
            if 0 < size <= min(self._room, _LARGEST_COPIED):
                self._room -= size
                if type(value) is bytes:
                    return restore_copy, (entry.id, value)
                if isinstance(value, Packed) and not (value.refs or value.paths):
                    return restore_copy, (entry.id, value.parts)
        return super().reducer_override(obj)


class ErrorPickler(ValuePickler):
    """An exception's class matters more than its details, so it leaves out what cannot travel."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if (
            not issubclass(cls, BaseException)
            or cls in serializers
            or exception_state.pickles_itself(obj)
        ):
            return super().reducer_override(obj)
        args = tuple(
            arg if _may_travel(arg) else _describe(arg) for arg in exception_state.arguments(obj)
        )
        state = {k: v for k, v in exception_state.attributes(obj).items() if _may_travel(v)}
        return exception_state.rebuild, (cls, args, {}), state, None, None, exception_state.restore


def _may_travel(value: object) -> bool:
    members = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(member, BaseException) or can_pickle(member) for member in members)


def _describe(value: object) -> str:
    return f"<unpicklable {type(value).__name__}>"


def can_pickle(value: object) -> bool:
    try:
        ValuePickler().dump(value)
    except Exception:
        return False
    return True


def dumps(value: object) -> bytes:
    """A pickle that stands alone, for a value that holds no refs."""
    file = io.BytesIO()
    Pickler(file, PROTOCOL).dump(value)
    return file.getvalue()


def dump_plain_arrays(value: object) -> list[Part] | None:
    """The parts of a value that is only arrays of numbers. Any other needs a `ValuePickler`."""
    ndarray = plain_arrays.array_class()
    return None if ndarray in serializers else plain_arrays.dump(value, ndarray)


def loads(parts: Sequence[bytes | memoryview], *, writable: bool = False) -> Any:
    """With `writable`, the value's arrays are private copies. Otherwise they are read-only."""
    data, *rest = parts
    buffers: list[Any] = rest
    if writable:
        buffers = list(map(aligned_copy, rest))
    elif type(data) is bytes:  # The parts came in a message, at any address.
        buffers = [aligned_copy(buffer).toreadonly() for buffer in rest]
    if data[0] == plain_arrays.MARK[0]:
        return plain_arrays.load(data, buffers)
    if writable and buffers:
        from localray.client.objects.writable import loads_writable

        return loads_writable(data, buffers)
    return pickle.loads(data, buffers=buffers)


def extend_import_path(entries: Sequence[PathEntry]) -> None:
    front = 0
    for path, appended in entries:
        if (entry := os.fsdecode(path)) not in sys.path:
            sys.path.insert(len(sys.path) if appended else front, entry)
            front += not appended
