"""The proxy's server: it accepts connections, and gets each request to a replica."""

from __future__ import annotations

import asyncio
import json
import socket
import ssl
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from localray.exceptions import RayError
from localray.serve.config import HTTPOptions
from localray.serve.exceptions import RayServeException
from localray.serve.http import answers
from localray.serve.http.connection import Connection, Exchange, Site
from localray.serve.http.lender import Lender
from localray.serve.http.relay import Relay
from localray.serve.http.routes import HEALTH, ROUTES, Routes
from localray.serve.http.transport import Closer, SocketTransport
from localray.serve.logs import logger
from localray.serve.routing.balancer import Seat, Ticket
from localray.serve.routing.router import Router
from localray.serve.specs import DeploymentID, Refusal

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

_SMALL_BODY = 2**16  # Bytes. uvicorn holds this much before it stops reading.
_ACCEPTS_AT_ONCE = 64
_SHORTAGE_PAUSE = 0.5  # Seconds.


class _Client(Connection):
    def __init__(self, site: Site, streak: int = 0) -> None:
        super().__init__(site)
        self.streak = streak  # How many of its recent requests were quick.
        self.has_body = asyncio.Event()

    def on_message_begin(self) -> None:
        self.has_body.clear()
        super().on_message_begin()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self.has_body.set()

    @property
    def can_be_lent(self) -> bool:
        # The request of a socket that has just been closed is cancelled only in the next turn.
        is_plain = type(self.transport) is SocketTransport and not self.transport.is_closing()
        is_clean = self.replay is not None and self.begun == 1
        return is_plain and is_clean and not self.transport.get_write_buffer_size()


class _Visit(Ticket):
    """A request's place in its router's queue."""

    def __init__(self, router: Router, exchange: Exchange) -> None:
        self.model_id = exchange.context.multiplexed_model_id
        self.session_id = exchange.context.session_id
        self._router = router
        self._outcome: tuple[Seat, bool] | Exception | None = None
        self._decided = asyncio.Event()

    def start(self, seat: Seat, is_invited: bool) -> None:
        self._outcome = seat, is_invited
        self._decided.set()

    def fail(self, error: Exception) -> None:
        self._outcome = error
        self._decided.set()

    async def seat(self) -> tuple[Seat, bool]:
        try:
            await self._decided.wait()
        except asyncio.CancelledError:
            if not self._router.withdraw(self) and isinstance(self._outcome, tuple):
                self._router.release(self._outcome[0])
            raise
        outcome, self._outcome = self._outcome, None
        self._decided.clear()
        if not isinstance(outcome, tuple):
            raise outcome or AssertionError
        return outcome


class Front:
    def __init__(
        self,
        controller: Any,
        options: HTTPOptions,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._controller = controller
        self._listener = listener
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._site = Site(options, self._serve)
        self._closer = Closer()
        self._routes = Routes({})
        self._routers: dict[DeploymentID, Router] = {}
        self._lenders: dict[str, Lender] = {}  # By replica.
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_draining = False
        self._was_used = True  # Since the last call of `drain`.
        self._quiet_since = 0.0
        self._listen()

    def set_routes(self, table: dict[str, DeploymentID]) -> None:
        self._routes = Routes(table)
        self._routers = {
            id: self._routers.get(id) or Router(self._controller, id, loop=self._loop)
            for id in table.values()
        }
        for lender in self._lenders.values():
            lender.tell(self._routes)

    def drain(self) -> float:
        """Fail health checks from now on, and return for how many seconds no request has come.

        A load balancer sends nothing more once the check fails, but other clients may go on.
        """
        is_lending = any(lender.has_loans for lender in self._lenders.values())
        if self._was_used or is_lending or any(each.running for each in self._site.connections):
            self._quiet_since = self._loop.time()
        self._is_draining, self._was_used = True, False
        return self._loop.time() - self._quiet_since

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for lender in self._lenders.values():
            lender.end()
        self._site.close()
        self._closer.finish_all()

    # Connections

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                sock, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                logger.error(f"New connections must wait: {error}. See `ulimit -n`.")
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_SHORTAGE_PAUSE, self._listen)
                return
            sock.setblocking(False)
            with suppress(OSError):  # The client has left already, as the first read will show.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                self._spawn(self._shake_hands(sock))
            else:
                self._adopt(sock, b"", 0)

    async def _shake_hands(self, sock: socket.socket) -> None:
        with suppress(OSError, asyncio.TimeoutError):  # It is the client's failure.
            await self._loop.connect_accepted_socket(
                partial(_Client, self._site),
                sock,
                ssl=self._tls,
                ssl_handshake_timeout=self._site.options.client_timeout_s,
            )

    def _adopt(self, sock: socket.socket, received: bytes, streak: int) -> None:
        client = _Client(self._site, streak)
        SocketTransport(sock, client, partial(self._closer.close, sock)).resume_reading()
        if received:
            client.data_received(received)

    def _spawn(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    # Requests

    async def _serve(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        prefix, context = self._routes.match(scope["path"]), exchange.context
        if prefix is None:
            exchange.connection.replay = None
            await self._own_answer(scope["path"]).send(scope, send)
            return
        self._was_used = True
        deployment, relay = self._routes.table[prefix], Relay(scope, receive, send, context)
        exchange.start_clock()
        while True:
            context.route, context.app_name = prefix, deployment.app_name
            try:
                await self._forward(self._routers[deployment], exchange, relay)
                return
            except RayServeException as refusal:
                # While the request waited, an update may have given its route another ingress.
                if self._routes.table.get(prefix, deployment) == deployment:
                    exchange.connection.replay = None
                    await answers.for_refusal(refusal).send(scope, send)
                    return
                deployment = self._routes.table[prefix]

    def _own_answer(self, path: str) -> answers.Answer:
        if path == HEALTH and self._is_draining:
            return answers.Answer(503, "This node is being drained.")
        if path == HEALTH:
            return answers.Answer(200, "success")
        if path == ROUTES:
            apps = {prefix: id.app_name for prefix, id in self._routes.table.items()}
            return answers.Answer(200, json.dumps(apps, separators=(",", ":")), b"application/json")
        text = f"Path {path!r} not found. Ping http://.../-/routes for available routes."
        return answers.Answer(404, text)

    async def _forward(self, router: Router, exchange: Exchange, relay: Relay) -> None:
        client: Any = exchange.connection
        cycle = exchange.cycle
        if 0 < exchange.length <= _SMALL_BODY and cycle and not cycle.waiting_for_100_continue:
            # The body is read first, so that a client that sends it slowly holds no slot.
            while cycle.more_body:
                await client.has_body.wait()
        router.submit(visit := _Visit(router, exchange))
        while True:
            seat, is_invited = await visit.seat()
            refusal: Refusal | None = None
            try:
                if client.can_be_lent and (lender := self._lender(seat)):
                    is_only = router.replica_count == 1
                    refusal = await lender.lend(exchange, client.streak, is_invited, is_only)
                else:
                    client.replay = None
                    if not (cycle and cycle.more_body):
                        await relay.read_first()
                    refusal = await relay.run(seat, is_invited)
            finally:
                if refusal is None:
                    router.release(seat)
            if refusal is None:
                return
            router.retry(visit, seat, refusal)

    def _lender(self, seat: Seat) -> Lender | None:
        id = seat.address.id
        if id not in self._lenders and seat.board:
            with suppress(OSError):
                parts = self._routes, self._adopt, self._closer.close
                self._lenders[id] = Lender(seat, seat.board, *parts)
                self._spawn(self._outlive(id, seat.address.actor))
        lender = self._lenders.get(id)
        return lender if lender and lender.has_room else None

    async def _outlive(self, id: str, actor: Any) -> None:
        with suppress(RayError):
            await actor.outlive.remote()
        self._lenders.pop(id).on_death()
