"""Finds the cluster that an address means, and gets in.

A cluster's directories on a host hold notes: how to reach it, and who started it. The address
of any other cluster is reached by TCP, with the user's token.
"""

from __future__ import annotations

import os
import socket
from typing import TYPE_CHECKING, NamedTuple

from localray.core import shortages, system
from localray.protocol import addresses
from localray.transport import directories, processes

if TYPE_CHECKING:
    from localray.protocol.specs import Access

STARTED = "start"  # In place of a pid, for what the `start` command made.

_LAUNCHER, _ACCESS = b"/launcher", b"/access"
_LOOPBACK = (addresses.LOCAL_IP, "localhost", "::1")
_CLIENT_SCHEME, _CLIENT_PORT = "ray://", 10001


class Launched(NamedTuple):
    """A head, or a node that joined from this host."""

    address: str  # Of its cluster.
    launcher: str
    directory: bytes


def this_host() -> str:
    """Equal for processes that can open each other's sockets and memory."""
    root = os.stat(directories.socket_root())
    return f"{system.boot_id()}/{os.getuid()}/{root.st_dev}/{root.st_ino}"


def leave_notes(directory: bytes, access: Access, launcher: str = "") -> None:
    import msgspec

    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with open(os.open(directory + _ACCESS, flags, 0o600), "wb") as note:
        note.write(msgspec.msgpack.encode(access))
    if launcher:  # It is written last, so that whoever finds it can read the other note.
        with open(directory + _LAUNCHER, "w") as text:
            text.write(launcher)


def read_access(directory: bytes) -> Access:
    import msgspec

    from localray.protocol.specs import Access

    with open(directory + _ACCESS, "rb") as note:
        try:
            return msgspec.msgpack.decode(note.read(), type=Access)
        except msgspec.DecodeError:
            raise ConnectionError("It is just starting, or another localray made it.") from None


def running() -> list[Launched]:
    """What this user has launched on this host, newest first."""
    found = []
    for _, path in directories.claimed(directories.socket_root()):
        try:
            with open(path + _LAUNCHER) as note:
                launcher, made = note.read(), os.fstat(note.fileno()).st_mtime_ns
            if directories.is_in_use(path):
                found.append((made, Launched(read_access(path).address, launcher, path)))
        except OSError as error:  # Nobody launched it by itself, or it is being removed.
            shortages.raise_if_no_descriptors(error)
    return [launched for _, launched in sorted(found, reverse=True)]


def started_clusters() -> list[str]:
    """The addresses of the clusters that `start` made or joined here, newest first."""
    return list({entry.address: None for entry in running() if entry.launcher == STARTED})


def all_clusters() -> list[str]:
    """The same addresses, and those of the runtimes that other programs have started."""
    return list({entry.address: None for entry in running()})


def own_clusters() -> list[str]:
    """The addresses of those that this process or an ancestor started, nearest and newest first."""
    entries = running()
    family = map(str, (os.getpid(), *processes.ancestors(os.getpid())))
    return [entry.address for pid in family for entry in entries if entry.launcher == pid]


def resolve_auto() -> str:
    given = os.environ.get("RAY_ADDRESS")
    if given and given != "auto":
        return given
    for address in (*own_clusters(), *started_clusters()):
        return address
    text = (
        "Could not find any running cluster for the address 'auto'. Start one with `localray start "
        "--head`, set RAY_ADDRESS, or call init() for a private one."
    )
    if others := ", ".join(all_clusters()):
        text += f" To reach another program's runtime, give its address (newest first): {others}"
    raise ConnectionError(text)


def parse(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix(_CLIENT_SCHEME).rpartition(":")
    host = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    is_host = 0 < len(host) < 256 and all(c.isalnum() or c in ".-_:%" for c in host)
    if not (
        is_host and address.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16
    ):
        raise ValueError(
            f"The address {address!r} is malformed. Give 'local', 'auto' or 'HOST:PORT', such as "
            "the ['address'] of what init() returned in another program."
        )
    return host, int(port)


def directory_at(address: str) -> bytes | None:
    """The directory of the control process or node at an address, if it is ours and here."""
    host, port = parse(address)
    path = directories.find_port(port)
    try:
        if path and directories.is_in_use(path) and host in (*_LOOPBACK, read_access(path).ip):
            return path
    except OSError as error:  # It is not there yet, or not any more.
        shortages.raise_if_no_descriptors(error)
    return None


def parts_here(address: str) -> list[bytes]:
    """The directories of what was launched on this host for a cluster, its head's first."""
    found, name = [], addresses.address(*parse(address))
    if (path := directory_at(address)) and is_head(path):
        found, name = [path], read_access(path).address
    members = (entry.directory for entry in running() if entry.address == name)
    return list(dict.fromkeys((*found, *members)))


def is_head(directory: bytes) -> bool:
    return os.path.exists(addresses.control_socket(directory))


def reach(address: str, tls: bool | None = None) -> tuple[Access, socket.socket]:
    """A socket to control, or else an error that says what to do. `tls` is as for `stranger`."""
    from localray.exceptions import AuthenticationError
    from localray.transport.network import open_socket

    local = parts_here(address)
    access = read_access(local[0]) if local else stranger(address, tls)
    try:
        sock = open_socket(access, access.control, persist=False)
    except AuthenticationError as error:
        from localray.transport import tokens

        cause = error if access.token else "It asks for a token, and this process has none."
        raise AuthenticationError(f"Cannot join {address}. {cause} {tokens.remedy()}") from None
    except (OSError, UnicodeError) as error:
        shortages.raise_if_no_descriptors(error)
        raise ConnectionError(_explain(address, error)) from None
    if sock.family != socket.AF_UNIX:  # From here on, no name has to be looked up.
        access.control.ip, access.ip = sock.getpeername()[0], access.ip or sock.getsockname()[0]
    return access, sock


def stranger(address: str, tls: bool | None = None) -> Access:
    """The way to a cluster that has no process here. By default the environment decides on TLS."""
    from localray.core.config import Config
    from localray.protocol.specs import Access, Endpoint
    from localray.transport import network, tokens

    host, port = parse(address)
    control = Endpoint(b"", "", host, port, addresses.control_socket(b""))
    name = addresses.address(host, port)
    access = Access(name, this_host(), "", control, tokens.load(), Config().cutoff)
    if (tokens.wants_tls() if tls is None else tls) and access.token:
        access.identity = network.identity(access.token)
    return access


def _explain(address: str, error: OSError | UnicodeError) -> str:
    from localray.protocol.wire import Mismatch

    host, port = parse(address)
    if isinstance(error, Mismatch):  # It names its own remedy.
        return f"Cannot join {address}. {error}"
    if not isinstance(error, ConnectionRefusedError | FileNotFoundError):
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        return f"Cannot join {address}: {cause}. Check the address, and the way to it."
    if address.startswith(_CLIENT_SCHEME) and port == _CLIENT_PORT:
        remedy = "Give the head's own port, 6379 by default: there is no separate client port."
    elif host in _LOOPBACK:
        remedy = "To start a new one, call init('local')."
    else:
        remedy = "Run `localray start --head` there, and let its port through the firewall."
    return f"No cluster is running at {address}. {remedy}"
