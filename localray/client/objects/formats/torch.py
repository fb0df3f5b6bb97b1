"""Puts the data of CPU tensors in a heap, where their readers share it until they write.

torch still describes each tensor, and rebuilds it. Only the storage in that description is
replaced. Parameters, modules, optimizers and sparse tensors are made of ordinary tensors.

How much of a storage is needed is known only once every tensor of the value has been met. So the
pickle gives each tensor a number, and a table that is written afterwards says where it lies.
"""

from __future__ import annotations

import marshal
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from localray.client.objects.formats.buffers import Buffers, Part, Reducer
from localray.client.objects.formats.heap import SMALL, Heap, HeapWriter

_MOST_COMPARED = 32  # Every pair of a group is tested for common elements.
_MOST_WORK: Any = 1000  # For one such test, which can take exponential time.
_ELEMENTS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}  # numpy copies these fastest.

# Every checkpoint names these functions, so torch cannot change them.
_REBUILD_SUBCLASS = torch._tensor._rebuild_from_type_v2
_REBUILD_SPARSE = torch._utils._rebuild_sparse_tensor
_REBUILD_DENSE = (torch._utils._rebuild_tensor_v2, getattr(torch._utils, "_rebuild_tensor_v3", 0))

Shape = tuple[int, ...]


def reducer_for(cls: type) -> Reducer | None:
    if issubclass(cls, torch.Tensor):
        return _reduce_tensor
    return _reduce_storage if cls is torch.TypedStorage else None


def _reduce_tensor(tensor: Any, buffers: Buffers) -> Any:
    writer = buffers.state(_TableWriter)
    if writer.is_shared and _is_plain(tensor):
        tensor = tensor.detach().contiguous()  # As Ray does under its variable.
    reduced = tensor.__reduce_ex__(5)
    if isinstance(reduced, str):
        return reduced
    return *_revised(tensor, reduced[0], reduced[1], writer), *reduced[2:]


def _restore_sparse(*arguments: Any) -> Any:
    """torch lists the tensor for `torch.load` to check. Left there, it would pin its blob."""
    tensor = _REBUILD_SPARSE(*arguments)
    listed = getattr(torch._utils, "_sparse_tensors_to_validate", [])
    listed[:] = [other for other in listed if other is not tensor]
    return tensor


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) is torch.Tensor and tensor.is_cpu and is_dense


def _revised(
    tensor: Any, rebuild: Any, arguments: tuple[Any, ...], writer: _TableWriter
) -> tuple[Any, tuple[Any, ...]]:
    """torch's call to rebuild the tensor, with a place in the heap instead of its storage."""
    if rebuild is _REBUILD_SUBCLASS:
        inner, cls, inner_arguments, state = arguments
        inner, inner_arguments = _revised(tensor, inner, inner_arguments, writer)
        return rebuild, (inner, cls, inner_arguments, state)
    if rebuild is _REBUILD_SPARSE:
        return _restore_sparse, arguments
    if rebuild not in _REBUILD_DENSE:
        return rebuild, arguments
    storage, offset, shape, strides, *others = arguments
    untyped = getattr(storage, "_untyped_storage", storage)
    view = _View(offset * tensor.element_size(), tensor.element_size(), shape, strides)
    if untyped.device.type != "cpu" or view.end > untyped.nbytes():
        return rebuild, arguments
    dtype = getattr(storage, "dtype", torch.uint8)
    return _restore_tensor, (writer, writer.add(untyped, view), dtype, rebuild, shape, *others)


def _restore_tensor(
    table: _Table, number: int, dtype: Any, rebuild: Callable[..., Any], shape: Shape, *others: Any
) -> Any:
    _, offset, strides = table.places[number]
    return rebuild(_restore_storage(table, number, dtype), offset, shape, strides, *others)


def _reduce_storage(storage: Any, buffers: Buffers) -> Any:
    """A quantized tensor is pickled with its whole storage."""
    untyped = storage._untyped_storage
    if untyped.device.type != "cpu":
        return NotImplemented
    writer = buffers.state(_TableWriter)
    number = writer.add(untyped, _View(0, 1, (untyped.nbytes(),), (1,)))
    return _restore_storage, (writer, number, storage.dtype)


def _restore_storage(table: _Table, number: int, dtype: Any) -> Any:
    untyped = table.storages[table.places[number][0]]
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


class _View(NamedTuple):
    """The elements of a storage that one tensor sees. `start` and `end` count bytes."""

    start: int
    itemsize: int
    shape: Shape
    strides: Shape

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.start
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1) * self.itemsize

    def elements(self, memory: Any) -> Any:
        strides = [stride * self.itemsize for stride in self.strides]
        return np.ndarray(self.shape, _ELEMENTS[self.itemsize], memory, self.start, strides)


class _Place(NamedTuple):
    """Where a reader finds a tensor. `offset` counts elements."""

    storage: int
    offset: int
    strides: Shape


class _TableWriter:
    """Gathers the views of each storage, and is unpickled as a `_Table`."""

    def __init__(self, buffers: Buffers) -> None:
        self.is_shared = os.environ.get("RAY_ENABLE_ZERO_COPY_TORCH_TENSORS") == "1"
        self._heap = HeapWriter(buffers, is_shared=self.is_shared)
        self._table: Part = []
        self._stand_in = buffers.reserve(self._table)
        self._storages: dict[int, Any] = {}
        self._numbers: dict[tuple[int, _View], int] = {}
        self._ranges: list[tuple[int, int]] = []  # Of the heap: one for each storage of the reader.
        buffers.after_pickling.append(self._write)

    def add(self, storage: Any, view: _View) -> int:
        """Returns the view's number. Tied weights have the same."""
        self._storages[storage._cdata] = storage
        return self._numbers.setdefault((storage._cdata, view), len(self._numbers))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, (self._heap, self._stand_in)

    def _write(self) -> None:
        views = defaultdict(list)
        for key, view in self._numbers:
            views[key].append(view)
        places = {
            self._numbers[key, view]: tuple(place)
            for key, storage in self._storages.items()
            for group in _overlapping(views[key])
            for view, place in self._store(_memory_of(storage), group)
        }
        self._table.append(marshal.dumps((self._ranges, places)))

    def _store(self, memory: Any, group: list[_View]) -> Iterator[tuple[_View, _Place]]:
        """Keep the group's range as it is, unless most of it lies between their elements."""
        start, end = group[0].start, max(view.end for view in group)
        if end - start > SMALL and _are_scattered(memory, group, end - start):
            for view in group:
                dense = np.ascontiguousarray(view.elements(memory))
                strides = tuple(stride // view.itemsize for stride in dense.strides)
                number = self._append(dense.ravel().view(np.uint8))
                yield view, _Place(number, 0, strides if view.shape else ())
            return
        start -= start % max(view.itemsize for view in group)
        number = self._append(memory[start:end])
        for view in group:
            yield view, _Place(number, (view.start - start) // view.itemsize, view.strides)

    def _append(self, data: Any) -> int:
        self._ranges.append((self._heap.append(data.data), len(data)))
        return len(self._ranges) - 1


def _overlapping(views: list[_View]) -> list[list[_View]]:
    """Groups of views whose ranges overlap or touch, each in the order of their starts."""
    groups: list[list[_View]] = []
    end = -1
    for view in sorted(views):
        if view.start > end:
            groups.append([])
        groups[-1].append(view)
        end = max(end, view.end)
    return groups


def _are_scattered(memory: Any, group: Sequence[_View], size: int) -> bool:
    """Whether the views use little of their range, and can be parted without untying any."""
    if len(group) > _MOST_COMPARED:
        return False
    arrays = [view.elements(memory) for view in group]
    return size > 1.5 * sum(array.nbytes for array in arrays) and not any(
        np.may_share_memory(a, b, _MOST_WORK) for a, b in combinations(arrays, 2)
    )


def _memory_of(storage: Any) -> Any:
    """`Tensor.numpy()` would forbid the sender ever to resize the storage again."""
    if not storage.nbytes():
        return np.empty(0, np.uint8)
    interface = {"data": (storage.data_ptr(), True), "shape": (storage.nbytes(),), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=storage))


class _Table:
    def __init__(self, heap: Heap, table: memoryview) -> None:
        ranges, self.places = marshal.loads(table)
        self.storages = [_open_storage(heap, start, size) for start, size in ranges]


def _open_storage(heap: Heap, start: int, size: int) -> Any:
    if memory := heap.in_place(start, size):
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    storage = torch.UntypedStorage(size)  # torch can resize only the memory that it allocated.
    heap.copy(start, size, storage.data_ptr())
    return storage
