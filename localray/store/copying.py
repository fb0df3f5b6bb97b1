"""Copies memory while other threads run, and on several of them when there is much."""

import sys
import threading
from functools import cache
from typing import Any

from localray.core import system

_LONG = 2**20
_SHARE = 2**23  # The least that is worth a thread.
_MOST_THREADS = 4  # More do not make memory faster.


def copy(target: memoryview, source: bytes | memoryview, pin: object) -> None:
    """`pin` keeps the target ours. A helper holds it, as an interrupt can leave one running."""
    numpy, size = sys.modules.get("numpy"), len(source)
    if size <= _LONG:
        target[:] = source
        return
    if not numpy:
        whole = memoryview(source)
        for start in range(0, size, _LONG):  # Other threads run between the pieces.
            target[start : start + _LONG] = whole[start : start + _LONG]
        return
    to, origin = numpy.frombuffer(target, "u1"), numpy.frombuffer(source, "u1")
    step = -(-size // max(1, min(size // _SHARE, _threads())))

    def copy_share(start: int, _pin: Any = pin) -> None:
        numpy.copyto(to[start : start + step], origin[start : start + step])

    helpers = []
    for start in range(step, size, step):
        helper = threading.Thread(target=copy_share, args=(start,), name="localray-copy")
        try:
            helper.start()
            helpers.append(helper)
        except RuntimeError:  # At the process limit.
            copy_share(start)
    copy_share(0)
    for helper in helpers:
        helper.join()


@cache
def _threads() -> int:
    return min(system.usable_cpus(), _MOST_THREADS)
