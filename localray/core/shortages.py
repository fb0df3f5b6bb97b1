"""Recognises that the system has run out of something, and says what it was and how to get more.

Nothing here opens a file or imports a module, since either may be what has just failed.
"""

import errno
import os
import resource
from collections.abc import Callable
from typing import TypeVar

from localray.core import system
from localray.core.text import byte_size, printable

T = TypeVar("T")

NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM)

_RESERVED_DESCRIPTORS = 8


def cause(error: BaseException, path: bytes | str = "") -> str:
    """The limit behind an error and its remedy, with no full stop, or "" if it is no shortage.

    `path` is where the write went, for an error that does not name a file itself.
    """
    process = f"process {os.getpid()}"
    match _error_number(error):
        case errno.EMFILE:
            return (
                f"Too many open files: {process} may have {_limit(resource.RLIMIT_NOFILE):,}. "
                "Close some, use fewer workers and actors, or raise `ulimit -n`"
            )
        case errno.ENFILE:
            return "Too many open files on this machine. Close some, or raise sysctl fs.file-max"
        case errno.ENOMEM if (size := system.address_space()) is not None:
            return (
                f"Cannot allocate memory: {process} may have {byte_size(size)} of address space. "
                "Use less, or raise `ulimit -v`"
            )
        case errno.ENOMEM | errno.ENOBUFS:
            return f"Cannot allocate memory: the system has refused {process} more"
        case errno.EAGAIN:
            return _no_more_processes()
        case errno.EFBIG if (size := _limit(resource.RLIMIT_FSIZE)) >= 0:
            return f"File too large: {process} may write {byte_size(size)}. Raise `ulimit -f`"
        case errno.ENOSPC | errno.EDQUOT as number:
            place = printable(os.fsdecode(getattr(error, "filename", None) or path))
            return f"{os.strerror(number)}{place and f' for {place}'}. Make room on that disk"
    return ""


def explain(error: BaseException, path: bytes | str = "") -> str:
    """As `cause`, but any other error gives its own message."""
    return cause(error, path) or printable(str(error) or type(error).__name__).rstrip(".")


def with_descriptors(opening: Callable[[], T]) -> T:
    """Call a function that needs descriptors. If none is free, raise the soft limit and retry."""
    try:
        return opening()
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
    system.raise_descriptor_limit()
    try:
        return opening()
    except OSError as error:
        raise (no_descriptors() if error.errno == errno.EMFILE else error) from None


def check_reserve(fd: int) -> None:
    """Raise OSError if a server should not keep this new descriptor, as it is one of the last.

    A server that leaves those free can still accept a connection, and say why it is refused. The
    kernel gives out the lowest free number, so a high one means that all below it are taken.
    """
    if 0 <= _limit(resource.RLIMIT_NOFILE) <= fd + _RESERVED_DESCRIPTORS:
        raise no_descriptors()


def raise_if_no_descriptors(error: BaseException) -> None:
    """For a search that takes an error to mean "not there", though it could not even look."""
    if (number := _error_number(error)) in NO_DESCRIPTORS:
        raise OSError(number, cause(error)) from None


def no_descriptors() -> OSError:
    return OSError(errno.EMFILE, cause(OSError(errno.EMFILE, "")))


def _error_number(error: BaseException) -> int | None:
    if isinstance(error, MemoryError):
        return errno.ENOMEM
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return errno.EAGAIN
    return error.errno if isinstance(error, OSError) else None


def _no_more_processes() -> str:
    count, size = _limit(resource.RLIMIT_NPROC), system.address_space()
    limits = [f"`ulimit -u`, which is {count:,}"] * (count >= 0)
    if size is not None:  # Each thread's stack takes address space.
        limits.append(f"`ulimit -v`, which is {byte_size(size)}")
    limits.append("the container's pids.max")
    return f"The system allows no more processes or threads. Raise {', or '.join(limits)}"


def _limit(kind: int) -> int:
    """The soft limit, or -1 if there is none."""
    soft = resource.getrlimit(kind)[0]
    return -1 if soft == resource.RLIM_INFINITY else soft
