"""Object refs, and the entry behind each.

Users' own pickles of refs and handles name `ref_to` and `restore_entry`, so those must stay here.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from localray.core.ids import OBJECT_ID_SIZE, TASK_ID_SIZE, JobID, TaskID, check_id
from localray.core.text import printable
from localray.protocol.values import Packed, Value
from localray.transport.reactor import Finalizer

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

R = TypeVar("R", covariant=True)


class Waits(NamedTuple):
    """How a ref waits for its value."""

    future: Callable[[Entry], Future[Any]]
    get_async: Callable[[Entry], Awaitable[Any]]


class Table(Protocol):
    """What a ref needs of the `ObjectTable` that it belongs to."""

    waiting: Waits

    def remember(self, entry: Entry) -> None: ...
    def adopt(self, id: bytes) -> Entry: ...
    def adopt_copy(self, id: bytes, value: Value) -> Entry: ...
    def share(self, entries: Iterable[Entry]) -> None: ...
    def hold_for_job(self, entry: Entry) -> None: ...
    def confirm(self) -> None: ...


class Tables:
    """Finds the tables that can be used now. `owners.py` supplies the one that finds any."""

    def current(self) -> Table | None:
        return None

    def of(self, entry: Entry) -> Table:
        raise stale(entry, is_forked=False)

    def note_unportable(self, usage: str) -> None:
        """Tell the portability check, which needs the client too."""


tables = Tables()


class Entry(Struct, eq=False, weakref=True):
    """This process's stake in an object, a blob or an actor.

    Python's own reference count decides how long it lasts. A private object is nothing but its
    entry. A shared one also has a `hold`, whose collection tells control.
    """

    id: bytes
    table: Table | None
    value: Value | None = None  # Set once, by the reactor or before anyone else sees the entry.
    keeps: tuple[object, ...] = ()  # What the value contains.
    hold: Finalizer | None = None
    borrowed: bool = False  # Only control can supply its value.
    publication: int = 0  # Control knows of it once the table has confirmed this number.
    # Any thread may add to these. It must check `value` again afterwards.
    watchers: list[Callable[[Entry], object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # Our own pickler never comes here, so nobody will tell us when this copy is gone.
        if self.table is not None and self.table is tables.current():
            self.table.hold_for_job(self)
        return restore_entry, (self.id,)


def result_id(call: bytes, index: int) -> bytes:
    """The id of a call's result, counted from 0. Those of an endless generator wrap around."""
    return call + ((index + 1) & 0xFFFFFFFF).to_bytes(4, "little")


def restore_entry(id: bytes) -> Entry:
    table = tables.current()
    return table.adopt(id) if table else Entry(id, None)


def restore_copy(id: bytes, data: bytes | tuple[bytes, ...]) -> ObjectRef[Any]:
    """A ref that has come with its value: a pickle, or the parts of one."""
    table, value = tables.current(), data if isinstance(data, bytes) else Packed(data)
    return ref_to(table.adopt_copy(id, value) if table else Entry(id, None))


class _OfWaiter:
    """A method of the asyncio task that waits for a ref. Other refs lack it, as all do in Ray."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, ref: ObjectRef[Any] | None, owner: type) -> Any:
        if (waiter := getattr(ref, "_waiter", None)) is None:
            raise AttributeError(f"'ObjectRef' object has no attribute {self._name!r}")
        return getattr(waiter, self._name)


class _StartingWaiter(_OfWaiter):
    """The first method that `asyncio.wait` asks for. It exists only on an event loop."""

    def __get__(self, ref: ObjectRef[Any] | None, owner: type) -> Any:
        import asyncio

        if ref is not None and (loop := asyncio._get_running_loop()):
            waiter = getattr(ref, "_waiter", None)
            if waiter is None or waiter.cancelled() or waiter.get_loop() is not loop:
                tables.of(ref._entry)  # A stale ref is refused here, and not in the task.
                ref._waiter = waiter = loop.create_task(_value_of(ref_to(ref._entry)))
                # The program may read the error through the ref, so asyncio must not log it.
                waiter.add_done_callback(lambda task: task.cancelled() or task.exception())
                tables.note_unportable("refs in asyncio.wait() from Python 3.11")
        return super().__get__(ref, owner)


async def _value_of(ref: ObjectRef[R]) -> R:
    return await ref


class ObjectRef(Generic[R]):
    """A value that a task will return or that `put` has stored. `get` or `await` gives it."""

    __slots__ = ("_entry", "_waiter", "__weakref__")
    __module__ = "localray"

    _waiter: asyncio.Task[R]

    # From Python 3.11, `asyncio.wait` uses what it is given as futures, without wrapping it.
    add_done_callback = _StartingWaiter()
    remove_done_callback = _OfWaiter()
    cancel = _OfWaiter()
    cancelled = _OfWaiter()
    done = _OfWaiter()
    exception = _OfWaiter()
    result = _OfWaiter()

    def __init__(self, id: bytes) -> None:
        check_id("ObjectRef", id, OBJECT_ID_SIZE)
        self._entry = restore_entry(id)

    @classmethod
    def size(cls) -> int:
        return OBJECT_ID_SIZE

    @classmethod
    def nil(cls) -> ObjectRef[Any]:
        return cls(b"\xff" * OBJECT_ID_SIZE)

    @classmethod
    def from_random(cls) -> ObjectRef[Any]:
        return cls(os.urandom(OBJECT_ID_SIZE))

    @classmethod
    def from_binary(cls, id_bytes: bytes) -> ObjectRef[Any]:
        return cls(id_bytes)

    @classmethod
    def from_hex(cls, hex_id: str) -> ObjectRef[Any]:
        return cls(bytes.fromhex(hex_id))

    def binary(self) -> bytes:
        """The id. It does not keep the object alive."""
        entry = self._entry
        if entry.table:
            entry.table.remember(entry)  # So that a ref made from the id finds it.
        return entry.id

    def hex(self) -> str:
        return self.binary().hex()

    def is_nil(self) -> bool:
        return self._entry.id == b"\xff" * OBJECT_ID_SIZE

    def task_id(self) -> TaskID:
        return TaskID(self._entry.id[:TASK_ID_SIZE])

    def job_id(self) -> JobID:
        return self.task_id().job_id()

    def future(self) -> Future[R]:
        """A `concurrent.futures.Future` of the value."""
        return tables.of(self._entry).waiting.future(self._entry)

    def as_future(self) -> asyncio.Future[R]:
        """An `asyncio.Future` of the value."""
        import asyncio

        return asyncio.wrap_future(self.future())

    def _on_completed(self, callback: Callable[[Any], object]) -> None:
        """Call it with the value, or with the error. Prefect relies on this name of Ray's."""

        def deliver(future: Future[R]) -> None:
            error = future.exception()
            callback(future.result() if error is None else error)

        self.future().add_done_callback(deliver)

    def __await__(self) -> Generator[Any, None, R]:
        return tables.of(self._entry).waiting.get_async(self._entry).__await__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectRef) and other._entry.id == self._entry.id

    def __hash__(self) -> int:
        return hash(self._entry.id)

    def __repr__(self) -> str:
        return f"ObjectRef({self._entry.id.hex()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ref_to, (self._entry,)

    def __copy__(self) -> ObjectRef[R]:
        return self

    def __deepcopy__(self, memo: object) -> ObjectRef[R]:
        return self


ObjectID = ObjectRef  # Its old name in Ray.


def ref_to(entry: Entry) -> ObjectRef[Any]:
    ref: ObjectRef[Any] = object.__new__(ObjectRef)
    ref._entry = entry
    return ref


def stale(entry: Entry, *, is_forked: bool) -> Exception:
    from localray.core.ids import ACTOR_ID_SIZE
    from localray.exceptions import ActorHandleNotFoundError

    if is_forked:
        cause = "belongs to the process that this one was forked from. Pass values, not refs."
    else:
        cause = "is from before the last shutdown() or init(). Make it again in this runtime."
    if len(entry.id) == ACTOR_ID_SIZE:
        return ActorHandleNotFoundError(
            f"Can't find actor {entry.id.hex()}. It might be dead or it's from a different "
            f"cluster: its handle {cause}"
        )
    return ValueError(f"ObjectRef({entry.id.hex()}) is from a different cluster: it {cause}")


def creation_site(kind: str) -> str:
    """The line of user code that is making a ref."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
    code = frame.f_code
    return printable(f"({kind}) {code.co_filename}:{code.co_name}:{frame.f_lineno}")
