"""Runs a generator on a thread, a few items ahead of its reader."""

from __future__ import annotations

import contextlib
import contextvars
import queue
import sys
import threading
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")

_ENDING = 60.0  # Seconds that a reader who leaves waits for the thread to clean up.


def prefetched(
    start: Callable[[threading.Event], Generator[T, None, None]], depth: int
) -> Generator[T, None, None]:
    """`start` is given an event that is set once the reader has left, to end its waits."""
    left = threading.Event()
    if not depth:
        yield from start(left)
        return
    # These queues have no lock that Ctrl-C could leave held.
    items: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()
    room: queue.SimpleQueue[None] = queue.SimpleQueue()

    def produce() -> None:
        try:
            with contextlib.closing(start(left)) as source:
                for count, item in enumerate(source, 1):
                    items.put([item])
                    if count >= depth:
                        room.get()
                    if left.is_set():
                        break
            items.put([])
        except BaseException as error:
            items.put(error)

    thread = threading.Thread(
        target=contextvars.copy_context().run, args=[produce], name="localray-data", daemon=True
    )
    try:
        thread.start()
        while (got := items.get()) != []:
            if isinstance(got, BaseException):
                raise got
            room.put(None)
            yield got.pop()
    finally:
        left.set()
        room.put(None)
        if thread.ident and thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(_ENDING)
