"""uvicorn's HTTP protocol, with limits on the client, and a record of where each request begins."""

from __future__ import annotations

import asyncio
import logging
import math
import re
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from time import monotonic
from typing import TYPE_CHECKING, Any

from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from localray.serve.config import HTTPOptions
from localray.serve.context import RequestContext
from localray.serve.http.answers import INTERNAL_ERROR, Answer
from localray.serve.meters import HttpMeter, Tap
from localray.serve.specs import new_request_id
from localray.util.metrics import metrics_are_enabled

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

_LEAST_PROGRESS = 1024  # Bytes of a body that must arrive within each `client_timeout_s`.
_LARGEST_MESSAGE = 2**24  # It limits the bytes in one message of a WebSocket.
_OFFER_OF_HTTP2 = re.compile(rb"(?im)^upgrade: *h2c\r\n")
_UPGRADE_WITH_BODY = Answer(
    400, "A request cannot have both a body and an Upgrade header. Send it without that header."
)

Handler = Callable[["Exchange", "Scope", "Receive", "Send"], Awaitable[None]]


class Exchange:
    """One request and its response."""

    __slots__ = ("connection", "context", "cycle", "deadline", "length", "tap", "task", "timer")

    def __init__(self, connection: Connection, context: RequestContext, length: int) -> None:
        self.connection = connection
        self.context = context
        self.length = length  # It is the body's length, or -1 if the body comes in chunks.
        self.cycle: Any = None  # This is uvicorn's state of the request. A WebSocket has none.
        self.deadline = math.inf
        self.tap: Tap | None = None
        # It is set only while the task should be cancelled if the client leaves.
        self.task: asyncio.Task[Any] | None = None
        self.timer: asyncio.TimerHandle | None = None

    def start_clock(self) -> None:
        if self.deadline < math.inf and self.cycle:
            self.timer = self.connection.loop.call_later(self.deadline - monotonic(), self._expire)

    def stop_clock(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer = None

    def cancel(self) -> None:
        if task := self.task:
            self.task = None
            task.cancel()

    def _expire(self) -> None:
        if not self.cycle.response_complete:
            self.connection.refuse(Answer(408, f"Request {self.context.request_id} timed out."))


class Site:
    """The connections of one process, and what they share."""

    def __init__(self, options: HTTPOptions, handler: Handler) -> None:
        self.options = options
        self.connections: set[Connection] = set()
        self.state = ServerState()
        self.config = Config(
            self._serve,
            http=Connection,
            ws=_websocket_protocol,  # type: ignore[arg-type]
            ws_max_size=min(_LARGEST_MESSAGE, options.max_body_bytes),
            lifespan="off",
            interface="asgi3",
            log_config=None,
            timeout_keep_alive=options.keep_alive_timeout_s,  # type: ignore[arg-type]
        )
        self.config.load()
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # Clients cause its warnings.
        self.meter = HttpMeter() if metrics_are_enabled() else None
        self._handler = handler
        self._timer: asyncio.TimerHandle
        self._tick()

    def close(self) -> None:
        self._timer.cancel()
        for connection in list(self.connections):
            connection.transport.abort()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope.pop("state")["exchange"]
        connection, cycle = exchange.connection, exchange.cycle
        if connection.transport.is_closing():
            await _until_lost(receive)
            return
        exchange.task, connection.running = asyncio.current_task(), exchange
        if self.meter:
            send = exchange.tap = self.meter.tap(exchange.context, scope, send)
        try:
            await self._handler(exchange, scope, receive, send)
        except asyncio.CancelledError:
            # `Exchange.cancel` clears the task first, so this cancellation came from elsewhere.
            if exchange.task and not connection.is_lost:
                connection.refuse(INTERNAL_ERROR)
        finally:
            exchange.task = exchange.tap = None
            exchange.stop_clock()
            if connection.running is exchange:
                connection.running = None
        if cycle and not cycle.response_complete:
            connection.transport.close()
            cycle.disconnected = True  # Otherwise uvicorn would log that we gave no response.
        elif not cycle and connection.transport.is_closing():
            # uvicorn would log that too, unless it first hears that the connection is lost.
            await asyncio.sleep(0)

    def _tick(self) -> None:
        date = formatdate(usegmt=True).encode()
        self.state.default_headers = [(b"date", date), (b"server", b"uvicorn")]
        now = monotonic()
        for connection in list(self.connections):
            connection.check_patience(now)
        period = min(1, self.options.client_timeout_s / 4)
        self._timer = asyncio.get_running_loop().call_later(period, self._tick)


class _Refused(Exception):
    """Stops the parser, after which uvicorn calls `send_400_response`."""


class Connection(HttpToolsProtocol):
    transport: Any

    def __init__(self, site: Site) -> None:
        super().__init__(site.config, site.state, {})
        self.access_log = False
        self.site = site
        self.options = site.options
        self.running: Exchange | None = None
        # This belongs to the newest request whose head is complete.
        self.exchange: Exchange | None = None
        self.is_between = True  # No byte of a request has been read since the last was answered.
        self.is_complete = False  # The newest request has been read to its end.
        self.is_lost = self.is_upgraded = self.is_lent = False
        # These are the bytes read since the last request was answered, which another process can
        # parse again. It is None once any of them has been acted on.
        self.replay: list[bytes] | None = None
        # It counts the requests in those bytes. A client that pipelines sends several.
        self.begun = 0
        self.body_size = 0
        # The client's timeouts count from this time, when it last made progress.
        self.since = monotonic()
        self._is_in_head = False
        self._head_size = self._received = self._body_size_since = self._unsent = 0
        self._unsent_since = 0.0
        self._refusal: Answer | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.site.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self.site.connections.discard(self)
        super().connection_lost(exc)
        if (running := self.running) and running.task and not running.cycle.response_complete:
            running.cycle.disconnected = True
            running.task.cancel()
        self.running = self.exchange = None

    def refuse(self, answer: Answer) -> None:
        """End the connection, with this answer unless another has been begun."""
        newest = self.exchange if not self._is_in_head else None
        exchange = self.running or newest
        if exchange and exchange.cycle and _is_answered(exchange.cycle):
            exchange = newest  # A handler may go on after its response, as background tasks do.
        if not (self.is_upgraded or (exchange and exchange.cycle.response_started)):
            self.transport.write(answer.last_words())
            if exchange and exchange.tap:
                exchange.tap.on_response(answer.status)
        if exchange and exchange.cycle and not exchange.cycle.response_complete:
            exchange.cycle.disconnected = True
            exchange.cancel()
        self.transport.close()

    def check_patience(self, now: float) -> None:
        timeout, transport = self.options.client_timeout_s, self.transport
        unsent = transport.get_write_buffer_size()
        if unsent != self._unsent or not unsent:
            self._unsent, self._unsent_since = unsent, now
        elif now > self._unsent_since + timeout:
            transport.abort()
        if transport.is_closing() and not unsent:
            self.site.connections.discard(self)
        elif self.is_upgraded or self.is_lent:
            pass
        elif self.is_between:
            if now > self.since + (self.options.keep_alive_timeout_s or timeout):
                transport.close()
        elif self._is_excused():
            self.since, self._body_size_since = now, self.body_size
        elif now > self.since + timeout:
            self.refuse(Answer(408, f"The request did not arrive within {timeout} s."))

    def _is_excused(self) -> bool:
        """Whether the client has made progress since the last check, or is itself kept waiting."""
        if self.is_complete or self.flow.read_paused:
            return True
        if self._is_in_head or not self.exchange:
            return self.running is not None
        has_progressed = self.body_size >= self._body_size_since + _LEAST_PROGRESS
        return has_progressed or bool(self.exchange.cycle.waiting_for_100_continue)

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    # From the parser

    def data_received(self, data: bytes | memoryview) -> None:
        data = bytes(data)  # It may be kept for a replay, and a view's buffer would be reused.
        if self.is_between:
            if b"h2c\r\n" in data:
                data = _without_offer_of_http2(data)
            self.is_between = self.is_complete = False
            self.exchange, self.replay, self.begun, self.since = None, [data], 0, monotonic()
            self._is_in_head, self._head_size = True, 0
        elif self.replay is not None:
            self.replay.append(data)
        self._received, begun = len(data), self.begun
        is_all_head = self._is_in_head
        super().data_received(data)
        if self._is_in_head and is_all_head and self.begun <= max(begun, 1):
            self._head_size += len(data)
            if self._head_size > self.options.max_header_bytes:
                self.refuse(self._head_too_large())
        elif self.is_complete and self.cycle and self.cycle.response_complete:
            self.on_exchange_over()  # The request was answered before all of its body had come.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.begun += 1
        self._is_in_head, self.is_complete = True, False

    def on_headers_complete(self) -> None:
        options, listed = self.options, self.headers
        if self._head_size + self._received > options.max_header_bytes:
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in listed)
            if size > options.max_header_bytes:
                self._stop_parser(self._head_too_large())
        headers = dict(listed)
        length = -1 if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        if length > options.max_body_bytes:
            self._stop_parser(self._body_too_large())
        if length and self.parser.should_upgrade():  # The parser would skip the body in silence.
            self._stop_parser(_UPGRADE_WITH_BODY)
        if not (id := headers.get(b"x-request-id")):
            listed.append((b"x-request-id", id := self.new_request_id().encode()))
        context = RequestContext(id.decode("latin-1"))
        if model := headers.get(b"serve_multiplexed_model_id") or headers.get(
            b"serve-multiplexed-model-id"
        ):
            context.multiplexed_model_id = model.decode("utf-8", "replace")
        if session := headers.get(b"x-session-id"):
            context.session_id = session.decode("utf-8", "replace")
        self.exchange = exchange = Exchange(self, context, length)
        if options.request_timeout_s:
            exchange.deadline = monotonic() + options.request_timeout_s
        self.scope["state"] = {"exchange": exchange}
        self.body_size = self._body_size_since = self._head_size = 0
        previous = self.cycle
        super().on_headers_complete()
        self._is_in_head = False
        if self.cycle is not previous:
            exchange.cycle = self.cycle
            self.cycle.default_headers = [*self.cycle.default_headers, (b"x-request-id", id)]

    def on_body(self, body: bytes) -> None:
        self.body_size += len(body)
        if self.body_size > self.options.max_body_bytes:
            self._stop_parser(self._body_too_large())
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.is_complete = True
        super().on_message_complete()

    def handle_websocket_upgrade(self) -> None:
        self.is_upgraded = True
        self.app_state = {"exchange": self.exchange}
        super().handle_websocket_upgrade()

    def send_400_response(self, msg: str) -> None:
        self.refuse(self._refusal or Answer(400, msg))

    def on_response_complete(self) -> None:
        self.replay = None
        if self.pipeline:
            super().on_response_complete()
            return
        self.flow.resume_reading()
        if self.is_complete and not self.transport.is_closing():
            self.on_exchange_over()

    def on_exchange_over(self) -> None:
        """Every request so far has been read to its end, and answered."""
        self.is_between, self.since = True, monotonic()

    def new_request_id(self) -> str:
        return new_request_id()

    def _stop_parser(self, answer: Answer) -> None:
        self._refusal = answer
        raise _Refused

    def _head_too_large(self) -> Answer:
        limit = self.options.max_header_bytes
        return Answer(431, f"The URL and headers exceed max_header_bytes, which is {limit:,}.")

    def _body_too_large(self) -> Answer:
        limit = self.options.max_body_bytes
        return Answer(413, f"The body exceeds max_body_bytes, which is {limit:,}.")


def _is_answered(cycle: Any) -> bool:
    """Whether the client has the whole response.

    Middleware may send every byte that it announced, and only later say that the response has
    ended.
    """
    has_sent_all = cycle.chunked_encoding is False and not cycle.expected_content_length
    return bool(cycle.response_complete or has_sent_all)


def _without_offer_of_http2(data: bytes) -> bytes:
    """Remove the header that offers an upgrade to HTTP/2.

    Java's client and `curl --http2` send it, and the parser would then drop the request's body.
    """
    head, gap, rest = data.partition(b"\r\n\r\n")
    return _OFFER_OF_HTTP2.sub(b"", head + gap) + rest


async def _until_lost(receive: Receive) -> None:
    while not (await receive())["type"].endswith(".disconnect"):
        await asyncio.sleep(0)


def _websocket_protocol(**arguments: Any) -> Any:
    """Import WebSocket support only when it is first needed, since most applications never do."""
    from localray.serve.http.websocket import WebSocketConnection

    return WebSocketConnection(**arguments)
