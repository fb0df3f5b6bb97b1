"""Makes the shared memory behind an arena."""

import os
from contextlib import suppress

from localray.core import system


def create_segment(size: int) -> int:
    """Return the descriptor of a new, sparse segment that has no name.

    So the kernel frees it when the last user ends, however that happens.
    """
    fd = _open_nameless()
    try:
        os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _open_nameless() -> int:
    # This takes no room in /dev/shm, which has 64 MB in Docker, and which a DataLoader needs.
    with suppress(OSError):
        return system.create_memory_file("localray")

    # `SharedMemory` wraps these two calls. It hides its descriptor, and starts a tracker process.
    from _posixshmem import shm_open, shm_unlink  # type: ignore[import-not-found]

    name = f"/localray-{os.urandom(8).hex()}"  # macOS allows 31 characters.
    fd: int = shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    shm_unlink(name)
    return fd
