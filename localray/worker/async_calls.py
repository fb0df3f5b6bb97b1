"""Runs the calls of one concurrency group of an async actor, and never blocks its event loop."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, closing, suppress
from functools import partial
from types import CoroutineType
from typing import Any, Protocol
from weakref import WeakSet

from localray.client.client import Client
from localray.client.objects.store import Blocks
from localray.client.waiting.reading import InputLost
from localray.core.clock import now
from localray.core.owners import close_with_worker
from localray.exceptions import AsyncioActorExit
from localray.protocol.messages import Call, Done
from localray.protocol.values import blob_of
from localray.worker.concurrency import LoopGroup
from localray.worker.execution import Executor, Target
from localray.worker.loop_replies import LoopReplies
from localray.worker.mailbox import Channel, current_channel
from localray.worker.outlets import Outlet, open_outlet

_TURN = 0.001  # Seconds that a generator which never awaits may keep its event loop.
_MOST_UNSENT = 256  # Replies to one caller, past which its generators wait.


class Actor(Target, Protocol):
    @property
    def is_stopping(self) -> bool: ...

    def request_stop(self, stop: SystemExit) -> None: ...


class _NotStored(Exception):
    """An item of a generator could not be stored, so none of its counted results can be used."""


class AsyncCalls:
    def __init__(self, client: Client, executor: Executor, actor: Actor, group: LoopGroup) -> None:
        self.group = group
        self._client = client
        self._context = client.context
        self._executor = executor
        self._actor = actor
        self._replies = LoopReplies(client)
        # For each caller, the end of the wait of its last call whose arguments are being fetched.
        self._last_fetching: dict[Channel, asyncio.Future[None]] = {}
        self._interrupted: WeakSet[asyncio.Task[Any]] = WeakSet()
        close_with_worker(self._end_replies)

    @property
    def is_storing(self) -> bool:
        """Whether a result is still on its way into the store, so that its reply has to wait."""
        return self._replies.unfinished > 0

    def submit(self, channel: Channel, calls: Sequence[Call]) -> None:
        """From the main thread."""
        channel.may_wait = False
        self.group.submit([partial(self._serve, channel, call) for call in calls])

    def finish_replies(self, timeout: float) -> None:
        """From the main thread, as the actor exits."""
        self._replies.close(timeout)

    def _end_replies(self) -> None:
        """In local mode no exit ends their thread, which cancelled calls need to the last."""
        if self.group.loop.is_closed():
            self._replies.close(0)

    async def _serve(self, channel: Channel, call: Call) -> None:
        if self._actor.is_stopping:
            return
        executor, replies, task = self._executor, self._replies, asyncio.current_task()
        assert task
        self._context.concurrent_call.set(call)
        current_channel.set(channel)
        stop = partial(task.get_loop().call_soon_threadsafe, self._interrupt, task)
        executor.running[call.id], started = stop, time.time()
        try:
            if done := await self._run(channel, call):
                done.started, done.thread = started, threading.get_ident()
                replies.send(channel, done)
            if replies.steps:
                await replies.finish()
        except asyncio.CancelledError:
            pass  # It came too late: the reply has been sent.
        except Exception as error:  # The result could not be stored.
            replies.send(channel, executor.failed(channel.caller, call, error, 0, None, replies))
            with suppress(asyncio.CancelledError):
                await replies.finish()
        finally:
            if executor.running.get(call.id) is stop:  # A retry with the same id may have begun.
                del executor.running[call.id]
                self._context.cancelled.pop(call.id, None)

    def _interrupt(self, task: asyncio.Task[Any]) -> None:
        self._interrupted.add(task)
        task.cancel()

    async def _run(self, channel: Channel, call: Call) -> Done | None:
        """None if the actor is to exit instead of replying."""
        executor, replies, options, started = self._executor, self._replies, call.options, now()
        outlet = open_outlet(self._client, replies, channel, call) if options else None
        cancelled, has_started = self._context.cancelled, False
        try:
            blocks = None
            if call.inputs or type(call.args) is not bytes or self._last_fetching:
                blocks = await self._fetch_arguments(channel, call)
            if call.id in cancelled:
                raise asyncio.CancelledError
            writable = options is not None and options.writable_args
            args, kwargs = executor.unpack_arguments(call.args, call.inputs, writable, blocks)
            del blocks
            has_started = True
            result = self._actor.load(call)(*args, **kwargs)
            if type(result) is CoroutineType:
                result = await result
            elif outlet:
                await self._drain(result, outlet, channel)
        except (SystemExit, AsyncioActorExit) as stop:
            self._actor.request_stop(SystemExit(getattr(stop, "code", 0)))
            return None
        except asyncio.CancelledError:
            return (executor.stopped if has_started else executor.cancelled)(call, now() - started)
        except InputLost:
            return executor.not_run(call)
        except _NotStored as error:
            cause = error.__cause__ or error
            return executor.failed(channel.caller, call, cause, now() - started, None, replies)
        except BaseException as error:
            if not outlet and asyncio.current_task() in self._interrupted:
                return executor.stopped(call, now() - started)
            return executor.failed(channel.caller, call, error, now() - started, outlet, replies)
        del args, kwargs  # Control need not confirm the holds of refs that are dropped by now.
        if cancelled and asyncio.current_task() in self._interrupted:  # The method has caught it.
            return executor.stopped(call, now() - started)
        if outlet:
            return outlet.returned(now() - started)
        return replies.returned(channel.caller, call, result, now() - started)

    async def _fetch_arguments(self, channel: Channel, call: Call) -> Blocks:
        """One caller's calls start in the order that they came, however long a fetch takes."""
        blobs = list(filter(None, map(blob_of, (call.args, *call.inputs))))
        blocks, rest = self._client.awaiting.load(blobs) if blobs else ({}, None)
        previous = self._last_fetching.get(channel)
        if rest is None and previous is None:
            return blocks
        ours = self._last_fetching[channel] = asyncio.get_running_loop().create_future()

        def let_next_start(_: object = None) -> None:
            ours.set_result(None)
            if self._last_fetching[channel] is ours:
                del self._last_fetching[channel]

        try:
            if rest is not None:
                blocks |= await rest
                if (own := blob_of(call.args)) and blocks[own.id] is None:
                    blocks |= await self._client.awaiting.recover(call.args, own)
            if previous is not None:
                await asyncio.shield(previous)
        finally:
            if previous is None or previous.done():
                let_next_start()
            else:
                previous.add_done_callback(let_next_start)
        return blocks

    async def _drain(
        self, generator: Generator[Any] | AsyncGenerator[Any], outlet: Outlet, channel: Channel
    ) -> None:
        """A cancel arrives at one of the awaits."""
        loop, turn_ends = asyncio.get_running_loop(), now() + _TURN
        items = generator if isinstance(generator, AsyncGenerator) else _as_async(generator)
        async with aclosing(items):
            async for item in items:
                outlet.add(item)
                del item
                if self._replies.steps:
                    await self._store_item()
                if 0 < outlet.room <= outlet.count:
                    answered = asyncio.Event()
                    outlet.ask_for_room(
                        partial(loop.call_soon_threadsafe, answered.set), outlet.count
                    )
                    await answered.wait()
                elif now() > turn_ends:
                    await asyncio.sleep(0)
                    # Otherwise items could pile up faster than they leave, with other replies
                    # behind them.
                    while channel.backlog > _MOST_UNSENT:
                        await asyncio.sleep(_TURN)
                    turn_ends = now() + _TURN
                if not outlet.room:
                    return

    async def _store_item(self) -> None:
        try:
            await self._replies.finish()
        except Exception as error:
            raise _NotStored from error


async def _as_async(generator: Generator[Any]) -> AsyncGenerator[Any]:
    with closing(generator):
        for item in generator:
            yield item
