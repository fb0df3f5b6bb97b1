"""The addresses at which workers reach each other."""

from __future__ import annotations

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import localray
from localray.core.owners import process_state
from localray.train.backend import WorkerGroup
from localray.train.functions import get_context

_CONNECT = 5.0  # Seconds.


class _Endpoint(NamedTuple):
    rank: int
    host: str
    interface: str
    ip: str
    port: int

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host} ({self.ip} on the interface {self.interface})"


def listen(ip: str | None = None) -> socket.socket:
    """A socket on a free port of this address, by default the node's."""
    ip = ip or localray.util.get_node_ip_address()
    return socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)


def interface(variable: str | None) -> tuple[str, str]:
    """The name and address of the interface that a variable names, or else of the node's."""
    import psutil

    ip = localray.util.get_node_ip_address()
    addresses = {
        name: [entry.address for entry in sorted(entries) if entry.family.name[:7] == "AF_INET"]
        for name, entries in psutil.net_if_addrs().items()
    }
    if not (chosen := os.environ.get(variable or "", "").partition(",")[0]):
        return next((name for name, found in addresses.items() if ip in found), ""), ip
    if not addresses.get(chosen):
        raise ValueError(
            f"{variable} names the interface {chosen!r}, which has no address on "
            f"{socket.gethostname()}. Unset it, or choose one of {sorted(addresses)}."
        )
    return chosen, addresses[chosen][0]


def check_connections(worker_group: WorkerGroup, variable: str | None = None) -> None:
    """Raise within seconds unless each node reaches the others. Libraries try for half an hour."""
    endpoints = [each for each in worker_group.execute(_open_endpoint, variable) if each]
    worker_group.execute(_connect_to_all, endpoints, variable)
    worker_group.execute(_close_endpoint)


def _open_endpoint(variable: str | None) -> _Endpoint | None:
    if (context := get_context()).get_local_rank():
        return None
    name, ip = interface(variable)
    listener = process_state()[__name__] = listen(ip)
    port = listener.getsockname()[1]
    return _Endpoint(context.get_world_rank(), socket.gethostname(), name, ip, port)


def _close_endpoint() -> None:
    if listener := process_state().pop(__name__, None):
        listener.close()


def _connect_to_all(endpoints: list[_Endpoint], variable: str | None) -> None:
    rank = get_context().get_world_rank()
    if not (own := next((each for each in endpoints if each.rank == rank), None)):
        return

    other = f", or name another interface in {variable}" if variable else ""

    def connect(peer: _Endpoint) -> None:
        try:
            socket.create_connection((peer.ip, peer.port), _CONNECT).close()
        except OSError as error:
            raise ConnectionError(
                f"The {own} cannot connect to the {peer} at port {peer.port}: {error}. Workers "
                "connect to each other on any free port, so let the firewall allow that between "
                f"these hosts{other}."
            ) from None

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(connect, [peer for peer in endpoints if peer is not own]))
