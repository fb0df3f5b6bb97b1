"""Private directories that cannot be left behind.

Each is locked by the process that uses it. The kernel drops a lock with its process, so whoever
finds one free may delete the directory: that is how crashes are cleaned up after, too.

A process's sockets live in a directory named after its port. Nothing listens on that port. It
makes `127.0.0.1:PORT` an address that any process of this user can turn into a socket's path.
"""

import fcntl
import os
import time
from collections.abc import Iterator

from localray.core import shortages
from localray.core.clock import now

_PREFIX = b"localray-%d-" % os.getuid()
_LONGEST_ROOT = 55  # A socket's whole path has about 100 bytes.


class Directory:
    def __init__(self, path: bytes, lock: int) -> None:
        self.path = path
        self.lock = lock

    def remove(self) -> None:
        _remove_tree(self.path)
        os.close(self.lock)


def temp_root() -> bytes:
    for variable in (b"RAY_TMPDIR", b"TMPDIR"):
        if os.access(path := os.environb.get(variable, b""), os.W_OK):
            return os.path.abspath(path)
    return b"/tmp"


def socket_root() -> bytes:
    return root if len(root := temp_root()) <= _LONGEST_ROOT else b"/tmp"


def writable(name: str, path: object) -> bytes:
    """Make the directory that the argument `name` asks for."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, but got {path!r}.")
    directory: bytes = os.fsencode(os.path.abspath(path))
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise ValueError(f"{name} must be a directory that can be made: {error}.") from None
    if not os.access(directory, os.W_OK | os.X_OK):
        raise ValueError(f"{name} must be writable, but {os.fsdecode(directory)} is not.")
    return directory


def claim(root: bytes, name: str) -> Directory:
    """Make and lock a directory. Raises FileExistsError if the name is taken."""
    path = os.path.join(root, _PREFIX + name.encode())
    while True:
        os.mkdir(path, 0o700)
        # Until we hold the lock, a sweep can take the directory for a leftover.
        if held := lock(path, fcntl.LOCK_EX):
            return Directory(path, held)


def claim_port(port: int | None = None) -> tuple[int, Directory]:
    """Claim this port, or else any."""
    if port:
        sweep(socket_root())
        return port, claim(socket_root(), str(port))
    while True:
        port = 20_000 + int.from_bytes(os.urandom(4), "little") % 45_000
        try:
            return port, claim(socket_root(), str(port))
        except FileExistsError:
            continue


def find_port(port: int) -> bytes | None:
    for root in (socket_root(), b"/tmp"):
        path = os.path.join(root, _PREFIX + b"%d" % port)
        if _is_ours(path):
            return path
    return None


def claimed(root: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and path of each of this user's directories, in use or not."""
    try:
        names = os.listdir(root)
    except OSError as error:
        shortages.raise_if_no_descriptors(error)
        return
    for name in names:
        number, path = name.removeprefix(_PREFIX), os.path.join(root, name)
        if number != name and number.isdigit() and _is_ours(path):
            yield int(number), path


def is_in_use(path: bytes) -> bool:
    if held := lock(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
        os.close(held)
    return held is None and os.path.exists(path)


def wait_until_free(path: bytes, timeout: float) -> None:
    deadline = now() + timeout
    while is_in_use(path) and now() < deadline:
        time.sleep(0.001)


def sweep(*roots: bytes) -> None:
    """Delete this user's directories whose process has ended."""
    for root in set(roots):
        try:
            found = list(claimed(root))
        except OSError:
            continue  # No descriptor is free, so the leftovers wait for a later sweep.
        for _, path in found:
            if held := lock(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
                Directory(path, held).remove()


def _is_ours(path: bytes) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return status.st_uid == os.getuid() and status.st_mode & 0o170777 == 0o040700


def lock(path: bytes, operation: int) -> int | None:
    """A descriptor that holds the lock, or None if that is taken or the directory is gone.

    Only an owner locks exclusively, so those who merely look never mislead each other.
    """
    try:
        opened = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    try:
        held = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 3)  # Never a standard stream's number.
    finally:
        os.close(opened)
    try:
        fcntl.flock(held, operation)
        if os.path.samestat(os.fstat(held), os.lstat(path)):
            return held
    except (BlockingIOError, FileNotFoundError):
        pass
    os.close(held)
    return None


def _remove_tree(path: bytes) -> None:
    import shutil

    shutil.rmtree(path, ignore_errors=True)
