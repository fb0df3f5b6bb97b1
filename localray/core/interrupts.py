"""Keeps Ctrl-C out of steps that would otherwise leave something without an owner."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def put_off(*, undo: Callable[[], object]) -> Iterator[None]:
    """Let a quick block finish before Ctrl-C strikes. If it does strike, `undo` the block."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrivals, has_finished = [], False
    try:
        signal.signal(signal.SIGINT, lambda *arrival: arrivals.append(arrival))
        yield
        has_finished = True
    finally:
        try:
            signal.signal(signal.SIGINT, handler)
            if arrivals:
                handler(*arrivals[0])
        except BaseException:
            if has_finished:
                undo()
            raise
