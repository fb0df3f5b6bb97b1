"""Every Linux-only call, each beside its portable POSIX fallback.

LOCALRAY_PORTABLE=1 selects the fallbacks on Linux too, which is how they are tested.
"""

import errno
import mmap
import os
import resource
import select
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

LINUX = sys.platform == "linux" and os.environ.get("LOCALRAY_PORTABLE") != "1"

CAN_FORK_WORKERS = LINUX  # The system libraries of macOS do not survive a fork without exec.
CAN_WRITE_SEGMENTS = LINUX  # Elsewhere shared memory can only be mapped.
CAN_MUTE = LINUX  # Only epoll notices a change while another thread waits in it.

READABLE = select.POLLIN  # epoll uses the same bits.
WRITABLE = select.POLLOUT

_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25
HUGE_PAGE = 2**21
_ESTABLISHED = b"\x01"


class Poller(Protocol):
    def register(self, fd: int, events: int, /) -> None: ...
    def modify(self, fd: int, events: int, /) -> None: ...
    def unregister(self, fd: int, /) -> None: ...
    def poll(self, timeout: float | None, max_events: int, /) -> list[tuple[int, int]]: ...
    def close(self) -> None: ...


class _PortablePoller:
    def __init__(self) -> None:
        self._poll = select.poll()

    def register(self, fd: int, events: int) -> None:
        self._poll.register(fd, events)

    modify = register

    def unregister(self, fd: int) -> None:
        self._poll.unregister(fd)

    def poll(self, timeout: float | None, max_events: int) -> list[tuple[int, int]]:
        return self._poll.poll(None if timeout is None else timeout * 1000)

    def close(self) -> None:
        """poll(2) holds no descriptor."""


def new_poller() -> Poller:
    return select.epoll() if LINUX else _PortablePoller()


def populate(memory: mmap.mmap, start: int, size: int) -> None:
    """Map many pages of shared memory in one call. Otherwise each is mapped by its first fault."""
    if LINUX:
        with suppress(OSError, ValueError):  # Linux is older than 5.14, or the range is too long.
            memory.madvise(_MADV_POPULATE_READ, start, size)


def make_huge_page(fd: int, memory: mmap.mmap, start: int) -> None:
    """Back a stretch of shared memory with one huge page, keeping its bytes. Raises OSError.

    Linux 6.1 and later do this on request, even if shared memory gets no huge pages by itself.
    """
    if not LINUX:
        raise OSError(errno.ENOTSUP, "Only Linux has this.")
    os.posix_fallocate(fd, start, 1)  # The kernel refuses a stretch that has no page at all.
    memory.madvise(_MADV_COLLAPSE, start, HUGE_PAGE)


def keep_freed_memory() -> None:
    """Make glibc keep up to 32 MiB that was freed, or each task would fault its arrays in anew.

    glibc raises its thresholds when it frees a large mapping, unless the user has set them.
    """
    with suppress(MemoryError):
        bytes(2**24)  # Its pages are never touched.


def return_freed_memory() -> None:
    """Unasked, glibc gives back only the end of its heap, and none of the holes before that."""
    if LINUX:
        with suppress(AttributeError):  # Only glibc has this.
            _libc().malloc_trim(0)


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants. A container's first process may never reap."""
    if LINUX:
        _libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)


def command_line() -> memoryview:
    """The memory from which `ps` reads this process's arguments. It is empty if that is unknown."""
    fields = "".join(_read("/proc/self/stat", "\n")).rpartition(")")[2].split() if LINUX else []
    start, end = map(int, fields[45:47]) if len(fields) >= 47 else (0, 0)
    if not 0 < start < end:
        return memoryview(bytearray())
    import ctypes

    return memoryview((ctypes.c_char * (end - start)).from_address(start)).cast("B")


def session_members(session: int) -> Iterator[int]:
    if LINUX:
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    else:
        import psutil

        pids = psutil.pids()
    for pid in pids:
        try:
            if pid and os.getsid(pid) == session:
                yield pid
        except OSError:
            continue  # It ended meanwhile.


def parent_of(pid: int) -> int:
    """It is 0 for a process that has ended, or that this user may not inspect."""
    if LINUX:
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            return int(stat.read().rpartition(b")")[2].split()[1])
    else:
        import psutil

        with suppress(psutil.Error):
            return psutil.Process(pid).ppid()
    return 0


def is_safe_to_fork() -> bool:
    """Whether this process has one thread, and has not touched a GPU."""
    if not LINUX or len(os.listdir("/proc/self/task")) > 1:
        return False
    open_files = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return not any(path.startswith(("/dev/nvidia", "/dev/dxg", "/dev/kfd")) for path in open_files)


def boot_id() -> str:
    """Differs between machines, even those that share a name or a disk."""
    words = _read("/proc/sys/kernel/random/boot_id") if sys.platform == "linux" else []
    return words[0] if words else socket.gethostname()


def default_interface() -> str:
    """The one that the default route leaves by, or "" if that is unknown."""
    routes = map(str.split, _read("/proc/net/route", "\n") if LINUX else ())
    defaults = [(int(route[6]), route[0]) for route in routes if route[1] == route[7] == "0" * 8]
    return min(defaults)[1] if defaults else ""


def keep_alive(sock: socket.socket, interval: int, misses: int) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"
    for name, value in ((idle, interval), ("TCP_KEEPINTVL", interval), ("TCP_KEEPCNT", misses)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def silence(sock: socket.socket) -> float:
    """For how many seconds a TCP peer's host has failed to answer, or 0 if that is unknown.

    TCP_USER_TIMEOUT would not do: it also ends a connection whose peer is too busy to read.
    """
    if not LINUX:
        return 0
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 60)
    retransmits, probes, since_ack = struct.unpack("2x BB 52x I", info)
    return since_ack / 1000 if retransmits or probes > 1 else 0


def hold_pipe(fd: int) -> int:
    """A copy of a pipe's write end that on Linux is also a reader, so the pipe cannot break."""
    if LINUX:
        with suppress(OSError):
            return os.open(f"/proc/self/fd/{fd}", os.O_RDWR)
    return os.dup(fd)


def undelivered(sock: socket.socket) -> int:
    """The bytes written to a TCP socket that its peer's host lacks, or 0 if that is unknown."""
    if not LINUX or sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) != _ESTABLISHED:
        return 0
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard  # The most that macOS grants.
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def address_space() -> int | None:
    """The bytes that this process may map, if `ulimit -v` limits them."""
    soft = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def fill_standard_streams() -> None:
    """Open those that are closed, or a socket would take their number and be printed to."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        return b"/"  # It has been deleted.


def import_path() -> list[str]:
    """`sys.path`, in a form that holds in any directory."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    try:
        return list(map(os.path.abspath, entries))
    except FileNotFoundError:  # The working directory has been deleted.
        return list(filter(os.path.isabs, entries))


def usable_cpus(root: str = "/") -> int:
    """The CPUs that this process may really use. `root` holds `proc` and `sys`."""
    if not LINUX:
        return os.cpu_count() or 1
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroups(root, "cpu"):
        words = _read(f"{group}/cpu.max") or [
            *_read(f"{group}/cpu.cfs_quota_us"),
            *_read(f"{group}/cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            limits.append(int(words[0]) // int(words[1]))
    return max(1, min(limits))


def usable_memory(root: str = "/") -> int:
    """The bytes of memory that this process may really use. `root` holds `proc` and `sys`."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups(root, "memory") if LINUX else ():
        words = _read(f"{group}/memory.max") or _read(f"{group}/memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def memory_use(root: str = "/") -> tuple[int, int]:
    """The bytes in use and the limit, of the machine or of a cgroup, whichever is fuller.

    Cache that the kernel can reclaim does not count, and shared pages count once.
    """
    if not LINUX:
        import psutil

        memory = psutil.virtual_memory()
        return memory.total - memory.available, memory.total
    machine = _read(f"{root}/proc/meminfo")
    total = _field(machine, "MemTotal:") * 1024
    uses = [(total - _field(machine, "MemAvailable:") * 1024, total)]
    for group in _cgroups(root, "memory"):
        limit = _read(f"{group}/memory.max") or _read(f"{group}/memory.limit_in_bytes")
        if limit and limit[0].isdigit() and int(limit[0]) < total:
            used = _read(f"{group}/memory.current") or _read(f"{group}/memory.usage_in_bytes")
            stats = _read(f"{group}/memory.stat")
            cache = sum(
                _field(stats, f"total_{kind}") or _field(stats, kind)
                for kind in ("active_file", "inactive_file")
            )
            uses += [(int(word) - cache, int(limit[0])) for word in used]
    return max(uses, key=lambda use: use[0] / max(1, use[1]))


def create_memory_file(name: str) -> int:
    """A descriptor of shared memory that belongs to no mounted file system. Raises OSError.

    It calls libc, because a Python that was built for an old glibc lacks `os.memfd_create`.
    """
    import ctypes

    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if not (LINUX and create):
        raise OSError(errno.ENOSYS, "Only Linux has this, with glibc 2.27 or later.")
    fd: int = create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd


def _cgroups(root: str, controller: str) -> Iterator[str]:
    """The directories of this process's cgroup, v1 or v2, and its ancestors: any may set limits."""
    for line in _read(f"{root}/proc/self/cgroup", separator="\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = f"{root}/sys/fs/cgroup/{controller if controllers else ''}"
            steps = path.split("/")
            for depth in range(len(steps), 0, -1):
                yield mount + "/".join(steps[:depth])


def _field(words: list[str], name: str) -> int:
    return int(words[words.index(name) + 1]) if name in words else 0


def _read(path: str, separator: str | None = None) -> list[str]:
    try:
        with open(path) as file:
            return [word for word in file.read().split(separator) if word]
    except OSError:
        return []
