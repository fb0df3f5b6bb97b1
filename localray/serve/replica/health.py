"""Tells a replica that is sick from one that is only busy. It runs beside the replica's loop."""

from __future__ import annotations

import asyncio
import inspect
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from localray.serve.replica.servable import Servable
from localray.serve.replica.slots import Slots
from localray.serve.replica.threads import Threads

_STEPS = 10  # A check's timeout is counted down in this many steps.


class Health:
    def __init__(self, servable: Servable, slots: Slots, loop: asyncio.AbstractEventLoop) -> None:
        self._servable = servable
        self._slots = slots
        self._loop = loop

    async def problem(self, timeout: float) -> str:
        """Check the replica, and return what is wrong with it, or "" if it is healthy."""
        if not self._servable.has("check_health"):
            is_stuck = not await _within(self._ping(), timeout) and not self._slots.taken
            return f"Its event loop was stuck for {timeout} s, with no request." if is_stuck else ""
        check = self._servable.object.check_health
        try:
            if inspect.iscoroutinefunction(check):
                is_in_time = await self._check_on_loop(check, timeout)
            else:
                is_in_time = await self._check_on_thread(check, timeout)
        except Exception:
            return f"check_health failed:\n{traceback.format_exc()}"
        return "" if is_in_time else f"check_health did not return within {timeout} s."

    async def _check_on_thread(self, check: Callable[[], Any], timeout: float) -> bool:
        """Run a plain check, and return whether it ended in time.

        Time does not count while a request holds the GIL. This task notices that by waking late.
        """
        threads, step, steps_left = Threads(), timeout / _STEPS, _STEPS
        outcome = threads.run(partial(self._call_sync, check))
        try:
            while steps_left:
                started = time.monotonic()
                if (await asyncio.wait([outcome], timeout=step))[0]:
                    outcome.result()
                    return True
                if time.monotonic() < started + 2 * step or not self._slots.taken:
                    steps_left -= 1
            return False
        finally:
            outcome.cancel()
            threads.close()

    def _call_sync(self, check: Callable[[], Any]) -> None:
        if inspect.iscoroutine(result := check()):  # It is async, behind a decorator that is not.
            asyncio.run_coroutine_threadsafe(result, self._loop).result()

    async def _check_on_loop(self, check: Callable[[], Any], timeout: float) -> bool:
        """Run an async check, and return whether it ended in time.

        A check that cannot run because a request blocks the loop counts as passed.
        """
        coroutine = check()
        outcome = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))
        deadline, step = time.monotonic() + timeout, timeout / _STEPS
        try:
            while (started := time.monotonic()) < deadline:
                ping = self._ping()
                if (await asyncio.wait([outcome], timeout=step))[0]:
                    outcome.result()
                    return True
                is_blocked = not ping.done() or ping.result() > started + step / 2
                ping.cancel()
                if is_blocked and self._slots.taken and not coroutine.cr_running:
                    return True  # A request blocks the loop, so the check has had no fair chance.
            return False
        finally:
            outcome.cancel()

    def _ping(self) -> asyncio.Future[float]:
        """Return a future for the time at which the replica's loop gets round to answering."""
        answer: Future[float] = Future()
        answer.set_running_or_notify_cancel()
        self._loop.call_soon_threadsafe(lambda: answer.set_result(time.monotonic()))
        return asyncio.wrap_future(answer)


async def _within(future: asyncio.Future[Any], timeout: float) -> bool:
    """Whether the future ends in time. Its own error is raised, even if that is a TimeoutError."""
    if not (await asyncio.wait([future], timeout=timeout))[0]:
        future.cancel()
        return False
    future.result()
    return True
