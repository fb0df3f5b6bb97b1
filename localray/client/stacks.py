"""The stacks of this process's threads, and of the coroutines on their event loops."""

import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from localray.protocol import stacks
from localray.protocol.messages import ThreadStack


def take() -> Iterator[ThreadStack]:
    """All but the calling thread's. It reads source files, so not on the reactor."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    innermost = sys._current_frames()
    del innermost[threading.get_ident()]
    for ident, top in innermost.items():
        frames = [frame for frame, _ in traceback.walk_stack(top)][::-1]
        yield _describe(names.get(ident, f"Thread {ident:#x}"), frames)
        for task in _suspended_tasks(frames):
            yield _describe("asyncio task", _awaited(task.get_coro()))


def _describe(name: str, frames: Iterable[FrameType]) -> ThreadStack:
    places = [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames]
    return stacks.describe(name, places)


def _suspended_tasks(frames: list[FrameType]) -> list[Any]:
    """Those of the loop that these frames run. asyncio keeps no list of its loops."""
    if asyncio := sys.modules.get("asyncio"):
        for frame in frames:
            if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__:
                tasks = asyncio.all_tasks(frame.f_locals["self"])
                return [t for t in tasks if not getattr(t.get_coro(), "cr_running", False)]
    return []


def _awaited(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
