"""Chooses the addresses at which a cluster's processes listen, and opens their ports."""

from __future__ import annotations

import errno
import socket
from typing import NamedTuple

from localray.core import system
from localray.protocol.addresses import LOCAL_IP
from localray.transport import tcp

_EVERYWHERE = "0.0.0.0"


class Interface(NamedTuple):
    ip: str  # Other hosts are told to connect to this address.
    bound: tuple[str, ...]

    def listen(self, port: int) -> list[socket.socket]:
        try:
            return tcp.listen(self.bound, port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise FileExistsError(f"{self.ip}:{port} is in use.") from None
            if error.errno == errno.EADDRNOTAVAIL:
                known = ", ".join(_addresses().values())
                raise ValueError(f"{self.ip} is no address of this host's ({known}).") from None
            raise ValueError(f"Cannot listen on {self.ip}:{port}: {error.strerror}.") from None


def interface(wanted: str | None, default: str | None = None) -> Interface:
    """Listen on the user's choice and on loopback, which tunnels need, or else on all addresses."""
    if wanted in (None, _EVERYWHERE):
        ip = default or _main_address()
        return Interface(ip, (_EVERYWHERE, "::") if ":" in ip else (_EVERYWHERE,))
    try:
        found = socket.getaddrinfo(wanted, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{wanted!r} is no address or known host name: {error}.") from None
    ip = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    return Interface(ip, tuple(dict.fromkeys((ip, LOCAL_IP))))


def address_of(name: str) -> str:
    """Find the address of a network interface, whose name can be the same on many hosts."""
    if name not in (addresses := _addresses()):
        raise ValueError(f"It has no interface {name} that is up, only {', '.join(addresses)}.")
    return addresses[name]


def _main_address() -> str:
    """Find the host's main address in its own tables, without any network traffic or DNS query."""
    addresses = _addresses()
    others = (ip for ip in addresses.values() if not ip.startswith("127."))
    return addresses.get(system.default_interface()) or next(others, LOCAL_IP)


def _addresses() -> dict[str, str]:
    import psutil

    states = psutil.net_if_stats()
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET and name in states and states[name].isup
    }
