"""The actor that listens for HTTP on one host."""

from __future__ import annotations

import asyncio
import math
import socket
import ssl
from typing import TYPE_CHECKING, Any

from localray.serve import logs
from localray.serve.config import HTTPOptions, LoggingConfig
from localray.serve.specs import DeploymentID

if TYPE_CHECKING:
    from localray.serve.http.front import Front

_BACKLOG = 4096


class Proxy:
    __event_loop__ = "uvloop"

    async def __init__(  # type: ignore[misc]
        self, controller: Any, options: HTTPOptions, logging_config: LoggingConfig | None
    ) -> None:
        logs.configure(logging_config)
        self._controller = controller
        self._options = options
        self._listener: socket.socket | None = None
        self._tls: ssl.SSLContext | None = None
        self._front: Front | None = None
        self._life = asyncio.create_task(self._live())

    def __repr__(self) -> str:
        return "ServeProxy"

    async def bind(self) -> int | str:
        """Listen, and return the port or the reason for a failure.

        Clients wait in the backlog until the proxy has its routes.
        """
        options = self._options
        try:
            self._tls = _tls_context(options)
        except OSError as error:
            files = f"ssl_certfile={options.ssl_certfile!r}, ssl_keyfile={options.ssl_keyfile!r}"
            return f"Serve cannot load its TLS files ({files}): {error}."
        try:
            self._listener = self._listener or _listen(options)
        except OSError as error:
            return (
                f"Serve failed to bind to address '{options.host}:{options.port}': {error}. Choose "
                "another with serve.start(http_options={'port': ...}) or a command's --port. "
                "The port 0 is any free one."
            )
        port: int = self._listener.getsockname()[1]
        return port

    async def set_routes(self, table: dict[str, DeploymentID]) -> None:
        if self._front is None and self._listener:
            from localray.serve.http.front import Front

            self._front = Front(self._controller, self._options, self._listener, self._tls)
        if self._front:
            self._front.set_routes(table)

    async def drain(self) -> float:
        """Fail health checks from now on. Returns the seconds for which it has had no work."""
        return self._front.drain() if self._front else math.inf

    async def stop(self) -> None:
        self._life.cancel()
        await asyncio.wait([self._life])

    async def outlive(self) -> None:
        """Never returns, so its caller learns of this actor's death."""
        await asyncio.get_running_loop().create_future()

    async def _live(self) -> None:
        """Close the proxy when this is cancelled.

        In local mode no process ends with the actor, so nothing else would close its sockets.
        """
        try:
            await self.outlive()
        finally:
            if self._front:
                self._front.close()
            elif self._listener:
                self._listener.close()


def _listen(options: HTTPOptions) -> socket.socket:
    found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4, if the name has both.
    listener = socket.create_server(
        address, family=family, backlog=_BACKLOG, dualstack_ipv6=options.host == "::"
    )
    listener.setblocking(False)
    return listener


def _tls_context(options: HTTPOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # With no password at all, OpenSSL would ask the terminal for one.
    password = options.ssl_keyfile_password or ""
    context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password)
    if options.ssl_ca_certs:
        context.load_verify_locations(options.ssl_ca_certs)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context
