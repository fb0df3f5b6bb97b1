"""The replica's end of the loans: it answers on the client's own socket, and then gives it back."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from localray.serve.board import MOST_LOANS, Board
from localray.serve.config import HTTPOptions
from localray.serve.context import RequestContext
from localray.serve.http.connection import Connection, Exchange, Site
from localray.serve.http.loans import Link, LoanState, Notice, Offer, Outcome
from localray.serve.http.routes import Routes
from localray.serve.http.transport import CHUNK, SocketTransport
from localray.serve.replica.slots import Slots

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

Answerer = Callable[["Scope", "Receive", "Send", RequestContext], Awaitable[None]]

# All of these are in seconds. A replica keeps a connection only while its requests are quick,
# because letting the proxy choose a replica costs little beside a slow request. A request also
# counts as quick if it only waited its turn: other requests ended every `_BRISK` meanwhile.
_QUICK = 0.01
_BRISK = 0.004
_LONGEST_LOAN = 1  # Loans end this soon so that a new replica gets its share of the connections.
# A connection that waits for a slot goes back to the proxy if no request ends within one tick.
_TICK = 0.02
_LONGEST_PARK = 0.25
_LONGEST_IDLE = 0.1

_IDLE, _RUNNING, _ANSWERING = map(int, (LoanState.IDLE, LoanState.RUNNING, LoanState.ANSWERING))


class Borrower:
    def __init__(self, answer: Answerer, slots: Slots, board: Board) -> None:
        self.may_park = True
        self.slots = slots
        self.routes = Routes({})
        self.site: Site
        self._answer = answer
        self._board = board
        self._loop = asyncio.get_running_loop()
        self._listener: socket.socket | None = None
        # There are several only while the loans of a dead proxy are ending.
        self._lenders: set[_Lender] = set()
        self._is_ticking = False
        self._releases = 0

    def listen(self, options: HTTPOptions) -> None:
        self.site = Site(options, self._serve)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._board.socket_path)
        self._listener.listen()
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept, self._listener)

    @property
    def has_loans(self) -> bool:
        return any(lender.loans for lender in self._lenders)

    def return_unstarted(self) -> None:
        for loan in self._loans():
            loan.give_back_if_unstarted()

    def close(self) -> None:
        if self._listener:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
            for lender in self._lenders:
                lender.abandon()

    def watch(self) -> None:
        """Called when a connection begins to wait, for a slot or for its next request."""
        if not self._is_ticking:
            self._is_ticking, self._releases = True, self.slots.releases
            self._loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        now, is_stalled = monotonic(), self._releases == self.slots.releases
        self._is_ticking = False
        for loan in self._loans():
            if loan.is_parked:
                is_due = is_stalled or now > loan.since + _LONGEST_PARK
            else:
                is_due = now > loan.since + _LONGEST_IDLE
            if loan.is_between and is_due:
                loan.give_back_if_unstarted()
            elif loan.is_between:
                self.watch()

    def _loans(self) -> list[Loan]:
        return [loan for lender in self._lenders for loan in lender.loans]

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError:
            return
        for old in self._lenders:
            old.states = bytearray(MOST_LOANS)  # The new proxy will use the same indexes.
        self._lenders.add(_Lender(self, sock, self._board.loans, self._lenders.discard))

    async def _serve(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        loan: Any = exchange.connection
        # This task now releases the slot, because background tasks may outlast the loan.
        loan.has_slot = False
        exchange.start_clock()
        try:
            await self._answer(scope, receive, send, exchange.context)
        finally:
            self.slots.release()


class _Lender:
    """A proxy, as the replica sees it."""

    def __init__(
        self,
        borrower: Borrower,
        sock: socket.socket,
        states: memoryview,
        on_end: Callable[[_Lender], object],
    ) -> None:
        self.borrower = borrower
        self.states: memoryview | bytearray = states
        self.loans: set[Loan] = set()
        self.is_gone = False
        self._on_end = on_end
        self._link = Link(sock, self._on_message, self._on_gone)

    def tell(self, notice: Notice) -> None:
        self._link.send((notice.loan, int(notice.outcome), *notice[2:]))
        self._end_if_done()

    def abandon(self) -> None:
        """Drop the loans as a crash would. The proxy reads the state of each from the board."""
        for loan in self.loans:
            loan.transport.detach()
            loan.transport.sock.close()
        self.loans.clear()
        self._link.close()

    def _on_message(self, message: Any) -> None:
        if isinstance(message, dict):
            self.borrower.routes = Routes(message)
        elif sock := self._link.take_socket():
            self.loans.add(loan := Loan(self, Offer(*message), sock))
            loan.begin()
        else:
            self.tell(Notice(message[0], Outcome.FULL))

    def _on_gone(self) -> None:
        self.is_gone = True
        for loan in list(self.loans):
            loan.give_back_if_unstarted()
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self.is_gone and not self.loans:
            self._link.close()
            self._on_end(self)


class Loan(Connection):
    """A borrowed connection.

    It reads a request only with a slot in hand, and never past that request's end. So whatever
    the replica has not started is still in the socket, where the proxy finds it after a crash.
    """

    transport: SocketTransport

    def __init__(self, lender: _Lender, offer: Offer, sock: socket.socket) -> None:
        super().__init__(lender.borrower.site)
        self.has_slot = self.is_parked = False
        self._lender = lender
        self._borrower = lender.borrower
        self._slots = lender.borrower.slots
        self._offer = offer
        self._deployment = lender.borrower.routes.table.get(offer.route)
        self._is_first = True
        self._quick = 0
        self._releases = 0
        self._started, self._releases_at_start = 0.0, 0
        self._due = monotonic() + _LONGEST_LOAN
        SocketTransport(sock, self, self._on_closed).may_read = self._may_read

    def begin(self) -> None:
        self._ask_for_slot(self._offer.is_invited)

    def give_back_if_unstarted(self) -> None:
        if not self.is_between:
            return
        if not self._is_first:
            self._give_back()
        else:
            self._end(Outcome.STOPPING if self._slots.is_closed else Outcome.FULL)

    def new_request_id(self) -> str:
        return self._offer.request_id if self._is_first else super().new_request_id()

    # Starting a request

    def _may_read(self) -> int:
        if self.is_parked:
            # The socket stays readable, so the loop keeps calling this. While slots are being
            # released, that is cheaper than removing the socket from the loop and adding it again.
            if self._releases == self._slots.releases:
                self.transport.pause_reading()
            self._releases = self._slots.releases
        elif self.is_between:
            self._ask_for_slot(False)
        elif self.is_upgraded:
            return CHUNK
        elif not self.is_complete:
            length = self.exchange.length if self.exchange else -1
            return min(CHUNK, length - self.body_size) if length > 0 else CHUNK
        elif self.transport.has_more():
            self.transport.pause_reading()
        else:
            return 1  # The client has left.
        return 0

    def _ask_for_slot(self, is_invited: bool) -> None:
        if self._slots.take(is_invited):
            self._start()
        elif self._borrower.may_park and not self._slots.is_closed:
            self.is_parked, self.since, self._releases = True, monotonic(), -1
            self._slots.parked.append(self._start)
            self._borrower.watch()
        else:
            self.give_back_if_unstarted()

    def _start(self) -> None:
        transport = self.transport
        self.has_slot, self.is_parked, self._started = True, False, monotonic()
        self._releases_at_start = self._slots.releases
        self._lender.states[self._offer.loan] = _RUNNING
        transport.before_write = self._on_first_write
        transport.cork()
        transport.resume_reading()
        if self._is_first:
            self.data_received(self._offer.received)
        else:
            transport.read()
        if transport.is_closing():
            return
        exchange = self.exchange
        if self.is_between or not exchange or not (self._is_first or self._is_ours(exchange)):
            self._give_back(b"".join(self.replay or ()))
            return
        self.replay = None
        exchange.context.route = self._offer.route
        exchange.context.app_name = self._deployment.app_name if self._deployment else ""
        if self._is_first:
            exchange.deadline = self._offer.deadline

    def _is_ours(self, exchange: Exchange) -> bool:
        """Whether this replica may answer a request that it has read from a kept connection.

        It may only if the proxy could have chosen this replica for that request.
        """
        context, routes = exchange.context, self._borrower.routes
        return (
            self.begun == 1
            and exchange.cycle is not None
            and not (context.multiplexed_model_id or context.session_id)
            and routes.match(self.scope["path"]) == self._offer.route
            and routes.table[self._offer.route] == self._deployment
        )

    def handle_websocket_upgrade(self) -> None:
        if self._is_first:
            super().handle_websocket_upgrade()

    # Ending a request

    def _on_first_write(self) -> None:
        self._lender.states[self._offer.loan] = _ANSWERING

    def on_response_complete(self) -> None:
        if self.begun > 1:
            # The next request was read together with the end of a chunked body. The replica cannot
            # tell the proxy where it begins, so it closes the connection.
            self.transport.close()
        else:
            super().on_response_complete()

    def on_exchange_over(self) -> None:
        self.transport.when_flushed(self._keep_or_give_back)

    def _keep_or_give_back(self) -> None:
        super().on_exchange_over()
        self._lender.states[self._offer.loan] = _IDLE
        is_first, self._is_first = self._is_first, False
        took, others = self.since - self._started, self._slots.releases - self._releases_at_start
        self._quick = self._quick + 1 if took < _QUICK or took < _BRISK * others else -1
        is_welcome = self.since < self._due and not (self._slots.is_closed or self._lender.is_gone)
        if not (0 < self._quick <= self._offer.allowance and is_welcome):
            self._give_back()
            return
        if is_first:
            self._lender.tell(Notice(self._offer.loan, Outcome.KEPT))
        self.transport.resume_reading()
        self._borrower.watch()

    def _give_back(self, received: bytes = b"") -> None:
        self._end(Outcome.RETURNED, received)

    def _on_closed(self) -> None:
        self._end(Outcome.CLOSED)

    def _end(self, outcome: Outcome, received: bytes = b"") -> None:
        if self not in self._lender.loans:
            return
        self._lender.loans.remove(self)
        self.transport.detach()
        self.transport.sock.close()
        self._lender.tell(Notice(self._offer.loan, outcome, received, self._quick))
        if self.is_parked:
            self.is_parked = False
            self._slots.parked.remove(self._start)
        if self.has_slot:
            self.has_slot = False
            self._slots.release()
