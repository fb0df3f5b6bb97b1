"""Python stacks, as a process or its daemon reports them, and the signal that forces one out."""

import os
import signal
import sys
from collections.abc import Iterable
from itertools import dropwhile

from localray.core.text import printable
from localray.protocol.messages import Frame, ThreadStack

# Ignored by default, so it cannot end a worker. And a worker has no terminal to send it.
SIGNAL = signal.SIGWINCH

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep


def dump_path(node_directory: bytes, worker: bytes) -> bytes:
    return node_directory + b"/stack-" + worker.hex().encode()


def dump_on_signal(path: bytes) -> None:
    """faulthandler writes from its signal handler, so it works while C code holds the GIL."""
    import faulthandler

    try:
        faulthandler.register(SIGNAL, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    except OSError as error:  # A full disk, say. The worker is of use all the same.
        print(f"This worker's stack cannot be forced: {error}.", file=sys.stderr)


def describe(name: str, places: Iterable[tuple[str, int, str]]) -> ThreadStack:
    """From the file, line and function of each frame, the outermost first. It reads the files."""
    import linecache

    frames = [
        Frame(printable(file), line, printable(function), linecache.getline(file, line).strip())
        for file, line, function in places
    ]
    return ThreadStack(printable(name), frames)


def worth_showing(threads: list[ThreadStack], *, is_busy: bool) -> list[ThreadStack]:
    """Each thread from where it enters the program's code. If none does, all of a busy process."""
    trimmed = [ThreadStack(t.name, list(dropwhile(_is_machinery, t.frames))) for t in threads]
    return [thread for thread in trimmed if thread.frames] or (threads if is_busy else [])


def _is_machinery(frame: Frame) -> bool:
    if frame.file.startswith(_STANDARD):
        return "-packages" not in frame.file or frame.file.startswith(_PACKAGE)
    is_bootstrap = frame.file == "<string>" and frame.function == "<module>"
    return is_bootstrap or frame.file.startswith((_PACKAGE, "<frozen "))
