"""Makes Linux behave as macOS does, where the two differ in ways that localray could meet.

`environment` gives the variables for a driver, which all of its processes inherit. Each rule names
the place in XNU's source that it follows.
"""

import errno
import mmap
import os
import socket
import sys
from pathlib import Path

SOCKET_BUFFER = 8192  # PIPSIZ, in bsd/kern/uipc_usrreq.c.
BACKLOG = 128  # SOMAXCONN, in bsd/sys/socket.h.

_BACKLOG_VARIABLE = "MACOS_BACKLOG"


def environment(directory, *, backlog=BACKLOG):
    """A smaller `backlog` lets a few processes fill one."""
    site = Path(directory) / "macos"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(f"{Path(__file__).read_text()}\n_install()\n")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "LOCALRAY_PORTABLE": "1", _BACKLOG_VARIABLE: str(backlog)}


def emulate(monkeypatch, directory, **options):
    """For the runtimes that this process starts. The process itself stays as it is."""
    for name, value in environment(directory, **options).items():
        monkeypatch.setenv(name, value)


def _install():
    for name in ("listen", "connect", "send", "recv"):
        setattr(socket.socket, name, getattr(_Socket, name))
    mmap.mmap = _Mapping
    os.pwrite = _pwrite
    sys.addaudithook(_watch_proxy_lookups)


_plain, _plain_pwrite = socket.SocketType, os.pwrite


class _Socket:
    def listen(self, backlog=BACKLOG):
        """solisten() in uipc_socket.c caps the backlog."""
        _plain.listen(self, min(backlog, int(os.environ.get(_BACKLOG_VARIABLE, BACKLOG))))

    def connect(self, address):
        """unp_connect() in uipc_usrreq.c refuses when the backlog is full, where Linux waits."""
        if self.family != socket.AF_UNIX:
            return _plain.connect(self, address)
        timeout = self.gettimeout()
        self.setblocking(False)
        try:
            return _plain.connect(self, address)
        except BlockingIOError:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused") from None
        finally:
            self.settimeout(timeout)

    def send(self, data, flags=0):
        """sosendcheck() in uipc_socket.c ignores MSG_DONTWAIT, and a Unix socket holds little."""
        if self.family == socket.AF_UNIX:
            self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER // 2)  # It doubles.
        return _plain.send(self, data, flags & ~socket.MSG_DONTWAIT)

    def recv(self, *args):
        """Only a datagram socket is reset (uipc_usrreq.c), so unread data leaves no trace."""
        try:
            return _plain.recv(self, *args)
        except ConnectionResetError:
            if self.family != socket.AF_UNIX:
                raise
            return b""


def _is_shared_memory(fd):
    return fd >= 0 and os.readlink(f"/proc/self/fd/{fd}").startswith("/dev/shm/")


class _Mapping(mmap.mmap):
    def __new__(cls, fd, length, *args, **kwargs):
        """pshm_stat() in posix_shm.c gives no file type, so CPython does not look the size up."""
        if length == 0 and _is_shared_memory(fd):
            raise OSError(errno.EINVAL, "Invalid argument")
        return super().__new__(cls, fd, length, *args, **kwargs)


def _pwrite(fd, data, position):
    """Shared memory can only be mapped (posix_shm.c)."""
    if _is_shared_memory(fd):
        raise OSError(errno.ESPIPE, "Illegal seek")
    return _plain_pwrite(fd, data, position)


_first_pid = os.getpid()


def _watch_proxy_lookups(event, _):
    """With no proxy variable, urllib asks the system's frameworks, which may crash a fork."""
    if event == "urllib.Request" and os.getpid() != _first_pid:
        from urllib.request import getproxies_environment

        if not getproxies_environment():
            os.abort()
