"""Starts the dashboard and the metrics endpoint.

Each is a process of its own, so that it never takes a driver's GIL.
"""

from __future__ import annotations

import errno
import json
import secrets
import socket
import tempfile
from typing import TYPE_CHECKING

from localray.cluster.launch import Interpreter
from localray.exceptions import RaySystemError
from localray.protocol import addresses

if TYPE_CHECKING:
    from localray.client.client import Client

SETTINGS = "LOCALRAY_DASHBOARD"  # A variable, since other users can read a command line.

_LOOPBACK = "127.0.0.1"
_USUAL_PORT = 8265


def check_port(name: str, port: object) -> None:
    if port is not None and (type(port) is not int or not 0 <= port <= 65535):
        raise ValueError(f"{name} must be an int from 0 to 65535, but got {port!r}.")


def listen(port: int | None) -> socket.socket:
    """None means the usual port, or any if that is taken."""
    check_port("dashboard_port", port)
    try:
        return socket.create_server((_LOOPBACK, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        raise ValueError(
            f"The dashboard cannot use port {port}. Choose another, or 0 for any. ({error})"
        ) from None


def new_token() -> str:
    return secrets.token_hex(16)


def location(listener: socket.socket, token: str) -> str:
    """The URL without its scheme, which is Ray's form."""
    return f"{_LOOPBACK}:{listener.getsockname()[1]}/{token}/"


def launch(address: str, port: int | None, *, detached: bool) -> tuple[Interpreter, str]:
    """It ends with the cluster, and unless `detached`, with this process too."""
    token = new_token()
    with listen(port) as listener:
        return _start(listener, address, token, detached), location(listener, token)


def launch_metrics(
    address: str, port: int, host: str | None = None, *, detached: bool
) -> tuple[Interpreter | None, str]:
    """The server, which ends as the dashboard does, and a notice for the user.

    A taken port is no failure, since many programs name one that nobody scrapes.
    """
    family = socket.AF_INET6 if host and ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host or _LOOPBACK, port), family=family)
    except (OSError, TypeError) as error:  # The latter is for a name that cannot be encoded.
        if host and getattr(error, "errno", None) not in (errno.EADDRINUSE, errno.EACCES):
            raise ValueError(
                f"--metrics-export-host must be an address of this host, or 0.0.0.0 for all, but "
                f"got {host!r}. ({error})"
            ) from None
        return None, f"Metrics are not served. Choose another port than {port}. ({error})"
    with listener:
        url = f"http://{addresses.address(*listener.getsockname()[:2])}/metrics"
        return _start(listener, address, None, detached), f"Metrics are at {url}"


def _start(listener: socket.socket, address: str, token: str | None, detached: bool) -> Interpreter:
    """Without a token, the server has only the metrics."""
    jobs = detached and bool(token)  # As on Ray, `start` has one port for the page and the jobs.
    settings = json.dumps({"address": address, "token": token, "detached": detached, "jobs": jobs})
    with tempfile.TemporaryFile() as log:
        server = Interpreter("dashboard", log, {SETTINGS: settings}, listener.fileno())
        try:
            if not server.lifeline.recv(1):
                log.seek(0)
                last_words = log.read().decode(errors="replace")
                what = "dashboard" if token else "metrics endpoint"
                raise RaySystemError(f"The {what} failed to start. It wrote:\n{last_words}")
        except BaseException:
            server.close()
            raise
        return server


def include(client: Client, host: str, port: int | None) -> None:
    server, url = launch(client.context.address, port, detached=False)
    client.after_close.insert(0, server.close)
    client.context.dashboard_url = url
    notice = f"The dashboard is at http://{url}"
    if host not in (_LOOPBACK, "localhost"):
        notice += f" and not on {host}: it listens on loopback only. Forward its port with ssh -L."
    client.reactor.call_soon(client.console.notify, notice)


def include_metrics(client: Client, port: int) -> None:
    check_port("_metrics_export_port", port)
    server, notice = launch_metrics(client.context.address, port, detached=False)
    if server:
        client.after_close.insert(0, server.close)
    client.reactor.call_soon(client.console.notify, notice)
