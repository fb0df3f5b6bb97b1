"""`await`: waits that hold up no thread, and so no event loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.objects.store import Blocks, Store
from localray.client.objects.table import ObjectTable
from localray.client.refs import Entry
from localray.client.routes.shortcut import Shortcut
from localray.client.waiting.lending import CpuLender
from localray.client.waiting.reading import Reader
from localray.client.waiting.waits import Waiting
from localray.protocol.values import Blob, Failure, Payload, blob_to_read

if TYPE_CHECKING:
    import asyncio

_Outcomes = list[tuple["asyncio.Future[Any]", object]]


class Awaiting:
    def __init__(
        self,
        control: ControlClient,
        objects: ObjectTable,
        store: Store,
        reader: Reader,
        waiting: Waiting,
        lender: CpuLender,
        shortcut: Shortcut,
        context: Context,
    ) -> None:
        self._reactor = control.reactor
        self._objects = objects
        self._store = store
        self._reader = reader
        self._in_progress = waiting.in_progress
        self._lender = lender
        self._shortcut = shortcut
        self._context = context
        self._due: dict[asyncio.AbstractEventLoop, _Outcomes] = {}
        control.on_failure.append(lambda _: self._wake_loops())

    # From an event loop

    async def get_async(self, entry: Entry) -> Any:
        if entry.value is None:
            self._shortcut.take_reply(entry, False)
            # Even a reply that came at once gives way, or a loop of calls would starve the rest.
            await (self.until_ready(entry) if entry.value is None else _give_way())
        value, blocks = entry.value, None
        if value and (blob := blob_to_read(value)) and not (blocks := self._store.peek([blob])):
            with self._reader.recoveries.waiter(blocks_thread=False) as waiter:
                lends = self._context.actor is None
                start = partial(self._reader.when_readable, value, lends=lends, waiter=waiter)
                value, blocks = await self._from_reactor(start)
        return self._reader.open(entry, value, blocks)

    async def until_ready(self, entry: Entry) -> None:
        resolved = _new_future()
        watcher = partial(self._settle, resolved)
        entry.watchers.append(watcher)
        lends = False
        try:
            if entry.value is None:
                if entry.borrowed:
                    self._reactor.call_soon(self._objects.fetch, [entry])
                lends = self._context.actor is None and self._lender.lend(resolved)  # Actors go on.
                self._in_progress[resolved] = self._context.current_call(), (entry,), 0, None, 0
                await resolved
        finally:
            self._in_progress.pop(resolved, None)
            if lends:
                self._lender.take_back(resolved)
            if watcher in (watchers := entry.watchers):
                watchers.remove(watcher)

    def load(self, blobs: Sequence[Blob]) -> tuple[Blocks, asyncio.Future[Blocks] | None]:
        """The blocks that are at hand, and a future of the others if there are any."""
        blocks = self._store.peek(blobs)
        rest = [blob for blob in blobs if blob.id not in blocks]
        return blocks, self._from_reactor(partial(self._store.load_soon, rest)) if rest else None

    async def recover(self, payload: Payload, blob: Blob) -> Blocks:
        """For a lost blob that no task can make again: its error, or a copy after all."""
        found, blocks = await self._from_reactor(partial(self._reader.when_readable, payload))
        return {blob.id: found} if isinstance(found, Failure) else dict(blocks)

    def _from_reactor(
        self, start: Callable[[Callable[[Any], object]], object]
    ) -> asyncio.Future[Any]:
        """Run `start` on the reactor. The future gets what that passes to its argument."""
        future = _new_future()
        self._reactor.call_soon(start, partial(self._settle, future))
        return future

    # From the reactor's thread

    def _settle(self, future: asyncio.Future[Any], result: object) -> None:
        """Each loop is woken once for each turn, however many of its futures are due."""
        self._due.setdefault(future.get_loop(), []).append((future, result))
        if self._reactor.stopped:
            self._wake_loops()
        else:
            self._reactor.before_sleep(self._wake_loops)

    def _wake_loops(self) -> None:
        while self._due:
            loop, outcomes = self._due.popitem()
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_set_results, outcomes)


def _set_results(outcomes: _Outcomes) -> None:
    for future, result in outcomes:
        if not future.done():  # Its coroutine may have been cancelled.
            future.set_result(result)


def _new_future() -> asyncio.Future[Any]:
    import asyncio

    return asyncio.get_running_loop().create_future()


async def _give_way() -> None:
    import asyncio

    await asyncio.sleep(0)
