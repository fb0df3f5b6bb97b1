"""The responses that Serve gives by itself."""

from __future__ import annotations

import math
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

from localray.serve.exceptions import BackPressureError

if TYPE_CHECKING:
    from starlette.types import Scope, Send


class Answer(NamedTuple):
    status: int
    text: str
    content_type: bytes = b"text/plain; charset=utf-8"
    extra_headers: tuple[tuple[bytes, bytes], ...] = ()

    async def send(self, scope: Scope, send: Send) -> None:
        """Send the answer. For a WebSocket, it refuses the handshake."""
        kind, (headers, body) = "http.response", self._parts()
        if scope["type"] != "http":
            # uvicorn describes the body of a refusal itself, and a second length would be invalid.
            kind = "websocket.http.response"
            headers = [header for header in headers if not header[0].startswith(b"content-")]
        await send({"type": f"{kind}.start", "status": self.status, "headers": headers})
        await send({"type": f"{kind}.body", "body": body})

    def last_words(self) -> bytes:
        """Return the whole response as bytes, for a connection that is about to be closed."""
        headers, body = self._parts()
        first = f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}".encode()
        return b"\r\n".join([first, *map(b": ".join, headers), b"connection: close", b"", body])

    def _parts(self) -> tuple[list[tuple[bytes, bytes]], bytes]:
        body = self.text.encode("utf-8", "replace")
        headers = [
            (b"content-type", self.content_type),
            (b"content-length", b"%d" % len(body)),
            (b"x-content-type-options", b"nosniff"),  # The text may quote the client.
        ]
        return [*headers, *self.extra_headers], body


INTERNAL_ERROR = Answer(500, "Internal Server Error")


def for_refusal(error: Exception) -> Answer:
    if not isinstance(error, BackPressureError):
        return Answer(503, str(error))
    wait = error.retry_after_s
    extra = () if wait is None else ((b"retry-after", b"%d" % math.ceil(wait)),)
    return Answer(error.status_code, error.message, extra_headers=extra)
