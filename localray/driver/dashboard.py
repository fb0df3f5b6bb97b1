"""Starts the dashboard as a process of its own, so that it never takes a driver's GIL."""

from __future__ import annotations

import json
import secrets
import socket
import tempfile
from typing import TYPE_CHECKING

from localray.cluster.launch import Interpreter
from localray.exceptions import RaySystemError

if TYPE_CHECKING:
    from localray.client.client import Client

SETTINGS = "LOCALRAY_DASHBOARD"  # A variable, since other users can read a command line.

_LOOPBACK = "127.0.0.1"
_USUAL_PORT = 8265


def listen(port: int | None) -> socket.socket:
    """None means the usual port, or any if that is taken."""
    if port is not None and (type(port) is not int or not 0 <= port <= 65535):
        raise ValueError(f"dashboard_port must be an int from 0 to 65535, but got {port!r}.")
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
    settings = json.dumps({"address": address, "token": token, "detached": detached})
    with listen(port) as listener, tempfile.TemporaryFile() as log:
        server = Interpreter("dashboard", log, {SETTINGS: settings}, listener.fileno())
        try:
            if not server.lifeline.recv(1):
                log.seek(0)
                last_words = log.read().decode(errors="replace")
                raise RaySystemError(f"The dashboard failed to start. It wrote:\n{last_words}")
        except BaseException:
            server.close()
            raise
        return server, location(listener, token)


def include(client: Client, host: str, port: int | None) -> None:
    server, url = launch(client.context.address, port, detached=False)
    client.after_close.insert(0, server.close)
    client.context.dashboard_url = url
    notice = f"The dashboard is at http://{url}"
    if host not in (_LOOPBACK, "localhost"):
        notice += f" and not on {host}: it listens on loopback only. Forward its port with ssh -L."
    client.reactor.call_soon(client.console.notify, notice)
