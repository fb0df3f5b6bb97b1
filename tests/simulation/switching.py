"""Lets a thread lose the CPU at any call of the code that threads share, as the GIL does.

That doubles the cost of a seed, so only some seeds do it.
"""

import importlib
import pkgutil
import sys
from contextlib import contextmanager
from functools import cache
from inspect import CO_GENERATOR

from greenlet import getcurrent

from localray.transport import connection

# Their state belongs to one client. What a cache of the whole process spared, such as a second
# pickling of a class, would make a seed's course depend on the seeds before it.
_PACKAGES = ("client.calls", "client.routes", "client.waiting")
_MODULES = (
    *("calls.handles", "client.control", "client.generators", "client.submission"),
    *(f"client.objects.{name}" for name in ("daemon", "local_store", "slabs", "table")),
    *(f"worker.{name}" for name in ("actor", "async_calls", "concurrency", "execution")),
    *(f"worker.{name}" for name in ("loop_replies", "outlets", "replies", "tasks")),
    "transport.connection",
)


class ReentrantLock:
    """It need not exclude anybody, since its holder keeps the CPU."""

    def __enter__(self):
        thread = getcurrent()
        thread.locks = getattr(thread, "locks", 0) + 1

    def __exit__(self, *_):
        getcurrent().locks -= 1


@cache
def shared_files():
    """It imports them, because no thread may lose the CPU in the middle of an import."""
    names = list(_MODULES)
    for package in _PACKAGES:
        path = importlib.import_module(f"localray.{package}").__path__
        names += [module.name for module in pkgutil.iter_modules(path, f"{package}.")]
    return {importlib.import_module(f"localray.{name}").__file__ for name in names}


@contextmanager
def at_calls(kernel, share):
    files, draw = shared_files(), kernel.random.random
    cached = connection._answer_type.__wrapped__.__code__

    def on_event(frame, event, _):
        if event != "call" or frame.f_code.co_filename not in files or frame.f_code is cached:
            return
        if frame.f_code.co_flags & CO_GENERATOR:
            return  # It may be closing, and a Ctrl-C there would only be printed.
        thread, process = getcurrent(), kernel.process
        if thread is kernel.loop or getattr(thread, "locks", 0) or not process.alive:
            return
        if not process.reactor.lock_holders and draw() < share:
            process.stall(kernel.lag())

    previous = sys.getprofile()
    sys.setprofile(on_event if share else previous)
    try:
        yield
    finally:
        sys.setprofile(previous)
