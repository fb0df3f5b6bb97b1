"""Ray's REST API: admits an HTTP request, and passes it on through control as any client does.

So it needs nothing of the job server's process, and the dashboard can share its port with it.
"""

from __future__ import annotations

import hmac
import itertools
import re
import select
import socket
import socketserver
import ssl
import threading
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import unquote

import msgspec

from localray.core.clock import now
from localray.core.loopback import is_loopback_host
from localray.job_submission import keys
from localray.job_submission.channels import CHUNK, ClusterChannel, RequestError, check_size

_LOGS = re.compile(r"/api/jobs/([^/]+)/logs(/tail)?/?")
_SET_BY_BROWSERS = ("Origin", "Sec-Fetch-Site")  # A page can neither remove nor forge them.
_MOST_CONNECTIONS = 512  # Of each port. Further ones wait in its backlog.
_GREETING_TIMEOUT = 10  # Seconds of silence before a request has shown its key.
_TIMEOUT = 300
_LINGER = 2.0
_FRAME = 2**18  # Characters. Clients limit the size of a WebSocket's messages.


def serve(listener: socket.socket, cluster: str, token: bytes, tls: ssl.SSLContext | None) -> None:
    """It never returns."""
    _Server(listener, cluster, token, tls).serve_forever(3600)


def answer(handler: BaseHTTPRequestHandler, cluster: str, token: bytes) -> None:
    """Answer the request whose headers the handler has read. Its connection ends afterwards."""
    handler.close_connection = True
    handler.protocol_version = "HTTP/1.1"
    with suppress(OSError):  # The client has gone.
        _Exchange(handler, cluster, token).run()


class _Server(socketserver.ThreadingTCPServer):
    """Not `HTTPServer`, which looks up its own name in the DNS."""

    daemon_threads = True

    def __init__(
        self, listener: socket.socket, cluster: str, token: bytes, tls: ssl.SSLContext | None
    ) -> None:
        socketserver.BaseServer.__init__(self, listener.getsockname(), _Handler)
        self.socket = listener
        self.cluster = cluster
        self.token = token
        self._tls = tls
        self._room = threading.Semaphore(_MOST_CONNECTIONS)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._room.acquire()
        try:
            super().process_request(request, client_address)
        except BaseException:
            self._room.release()
            raise

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(_GREETING_TIMEOUT)
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as sock:
                super().finish_request(sock, client_address)
        except OSError:
            return  # The peer has gone, or does not speak TLS.
        finally:
            self._room.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        answer(self, self.server.cluster, self.server.token)

    do_POST = do_PUT = do_DELETE = do_OPTIONS = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """A client is told of its own mistakes, and nobody else needs to know."""


class _Exchange:
    def __init__(self, handler: BaseHTTPRequestHandler, cluster: str, token: bytes) -> None:
        self._handler = handler
        self._headers = handler.headers
        self._socket: socket.socket = handler.connection
        self._token = token
        self._channel = ClusterChannel(cluster)

    def run(self) -> None:
        try:
            self._admit()
            self._socket.settimeout(_TIMEOUT)
            body = self._route()
        except RequestError as error:
            self._refuse(error.status, error.reason)
        except OSError as error:
            self._refuse(503, str(error))
        else:
            if body is not None:
                self._send(200, "application/json", body)

    def _admit(self) -> None:
        if any(name in self._headers for name in _SET_BY_BROWSERS):
            raise RequestError(403, "The Jobs API takes no requests from browsers.")
        is_plain = not isinstance(self._socket, ssl.SSLSocket)
        if is_plain and not is_loopback_host(self._headers.get("Host", "")):
            raise RequestError(403, "Address this server as 127.0.0.1 or localhost.")
        scheme, _, key = self._headers.get("Authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode(), keys.key_of(self._token).encode())
        if not (is_right and scheme.lower() == "bearer"):
            raise RequestError(
                403 if key else 401,
                f"Unauthorized: the key is {'wrong' if key else 'missing'}. `localray job key` "
                "prints it on the head. Send it as `Authorization: Bearer KEY`, which Ray's "
                "client does with RAY_AUTH_MODE=token and RAY_AUTH_TOKEN=KEY.",
            )

    def _route(self) -> bytes | None:
        method, path, size = self._handler.command, self._handler.path, self._body_size()
        if method == "GET" and (logs := _LOGS.fullmatch(path.partition("?")[0])):
            pieces = self._channel.read_log(unquote(logs[1]), follow=bool(logs[2]))
            if logs[2]:
                self._tail(pieces)
                return None
            return msgspec.json.encode({"logs": "".join(pieces)})
        if method == "PUT" and "?" not in path:
            # The empty chunk lets an archive that is too large be refused before any is read.
            self._channel.upload(path, size, itertools.chain([b""], self._read_body(size)))
            return b"{}"
        check_size(size)
        return self._channel.call(method, path, b"".join(self._read_body(size)))

    def _body_size(self) -> int:
        size = self._headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self._headers or not re.fullmatch(r"[0-9]{1,18}", size):
            raise RequestError(411, "Give the size of the body as Content-Length.")
        return int(size)

    def _read_body(self, size: int) -> Iterator[bytes]:
        if self._headers.get("Expect", "").lower() == "100-continue":
            self._socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        while size:
            if not (chunk := self._handler.rfile.read(min(size, CHUNK))):
                raise RequestError(400, "The body is shorter than its Content-Length.")
            size -= len(chunk)
            yield chunk

    def _tail(self, pieces: Iterator[str]) -> None:
        """Send the log over a WebSocket, which closes in good order only if the job has ended."""
        from websockets.frames import CloseCode
        from websockets.http11 import Request
        from websockets.protocol import State
        from websockets.server import ServerProtocol

        pieces = itertools.chain([next(pieces)], pieces)  # A job that is unknown is refused here.
        protocol = ServerProtocol()
        lines = ["GET / HTTP/1.1", *(f"{name}: {it}" for name, it in self._headers.items())]
        protocol.receive_data("\r\n".join([*lines, "", ""]).encode("latin-1"))
        requests = [event for event in protocol.events_received() if isinstance(event, Request)]
        if not requests:
            raise RequestError(400, "This is no valid opening of a WebSocket.")
        protocol.send_response(protocol.accept(requests[0]))

        def is_open() -> bool:
            """Write what is due, after answering a ping or a farewell of the client's."""
            if select.select([self._socket], [], [], 0)[0]:
                if data := self._socket.recv(CHUNK):
                    protocol.receive_data(data)
                else:
                    protocol.receive_eof()
                protocol.events_received()
            self._socket.sendall(b"".join(protocol.data_to_send()))
            return protocol.state is State.OPEN

        code = CloseCode.NORMAL_CLOSURE
        try:
            for text in pieces:
                if not is_open():
                    return
                for start in range(0, len(text), _FRAME):
                    protocol.send_text(text[start : start + _FRAME].encode())
                self._socket.sendall(b"".join(protocol.data_to_send()))
        except (RequestError, OSError):
            code = CloseCode.INTERNAL_ERROR
        with suppress(OSError):
            if is_open():
                protocol.send_close(code)
                self._socket.sendall(b"".join(protocol.data_to_send()))
                self._socket.recv(CHUNK)  # Its farewell. Closing first could lose the last lines.

    def _refuse(self, status: int, reason: str) -> None:
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if challenge := self._headers.get(keys.CHALLENGE):
            headers[keys.PROOF] = keys.proof(self._token, challenge)
        self._send(status, "text/plain", reason.encode(errors="replace"), headers)
        # Closing a socket with a body unread would reset it, and the client could miss the reason.
        deadline = now() + _LINGER
        self._socket.settimeout(_LINGER)
        while now() < deadline and self._socket.recv(CHUNK):
            pass

    def _send(
        self, status: int, type: str, body: bytes, headers: dict[str, str] | None = None
    ) -> None:
        self._handler.send_response_only(status)
        usual = {
            "Content-Type": f"{type}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Connection": "close",
            "X-Content-Type-Options": "nosniff",
        }
        for name, value in (usual | (headers or {})).items():
            self._handler.send_header(name, value)
        self._handler.end_headers()
        self._handler.wfile.write(body)
