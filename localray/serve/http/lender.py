"""The proxy's end of the loans to one replica."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from localray.serve.board import MOST_LOANS, Board
from localray.serve.http.answers import INTERNAL_ERROR
from localray.serve.http.connection import Exchange
from localray.serve.http.loans import Link, LoanState, Notice, Offer, Outcome
from localray.serve.http.routes import Routes
from localray.serve.http.transport import SocketTransport
from localray.serve.routing.balancer import Seat
from localray.serve.specs import Refusal

# A connection's streak counts its recent quick requests, and a replica may keep the connection for
# that many more. So only a busy connection skips the proxy's choice of a replica, and not for ever.
# If there is only one replica, there is no choice to make, and it is allowed the longest streak.
_LEAST_STREAK, _LONGEST_STREAK = 16, 1024

# It takes a returned socket, the bytes that were read from it, and its streak.
Adopt = Callable[[socket.socket, bytes, int], object]


@dataclass
class _Loan:
    transport: SocketTransport
    streak: int
    answered: asyncio.Future[Refusal | None]


class Lender:
    def __init__(
        self,
        seat: Seat,
        board: Board,
        routes: Routes,
        adopt: Adopt,
        close: Callable[[socket.socket], object],
    ) -> None:
        """Raises OSError if the replica does not listen."""
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            sock.connect(board.socket_path)
        except OSError:
            sock.close()
            raise
        self.has_ended = False
        self._seat = seat
        self._states = board.loans
        self._adopt, self._close = adopt, close
        self._loans: dict[int, _Loan] = {}
        self._free: list[int] = []
        self._link = Link(sock, self._on_notice, self.end)
        self.tell(routes)

    @property
    def has_room(self) -> bool:
        return not self.has_ended and len(self._loans) < MOST_LOANS

    @property
    def has_loans(self) -> bool:
        return bool(self._loans)

    def tell(self, routes: Routes) -> None:
        self._link.send(routes.table)

    async def lend(
        self, exchange: Exchange, streak: int, is_invited: bool, is_only: bool
    ) -> Refusal | None:
        """Returns once the request has been answered, or with the reason why it has not started."""
        connection, context = exchange.connection, exchange.context
        index = self._free.pop() if self._free else len(self._loans)
        transport, answered = connection.transport, connection.loop.create_future()
        self._loans[index] = _Loan(transport, streak, answered)
        self._states[index] = LoanState.OFFERED
        allowance = _LONGEST_STREAK if is_only else streak if streak >= _LEAST_STREAK else 0
        if context.multiplexed_model_id or context.session_id:
            allowance = 0
        received = b"".join(connection.replay or ())
        offer = Offer(
            *(index, received, context.route, context.request_id, exchange.deadline),
            *(allowance, is_invited),
        )
        transport.pause_reading()
        exchange.stop_clock()
        task, exchange.task, connection.is_lent = exchange.task, None, True
        self._link.send(tuple(offer), transport.sock.fileno())
        if refusal := await answered:
            exchange.task, connection.is_lent = task, False
            exchange.start_clock()
            if not connection.flow.read_paused:
                transport.resume_reading()
        return refusal  # type: ignore[no-any-return]

    def on_death(self) -> None:
        """End the loans of a replica that has died.

        The link may never close by itself, because a child of the replica may hold its other end
        open.
        """
        self._link.read_rest()
        self.end()

    def end(self) -> None:
        self.has_ended = True
        self._link.close()
        for index, loan in list(self._loans.items()):
            state = self._states[index]
            if state == LoanState.RUNNING:
                with suppress(OSError):
                    loan.transport.sock.send(INTERNAL_ERROR.last_words())
            outcomes = {LoanState.OFFERED: Outcome.STOPPING, LoanState.IDLE: Outcome.RETURNED}
            self._on_notice((index, outcomes.get(LoanState(state), Outcome.CLOSED)))

    def _on_notice(self, message: tuple[int, ...]) -> None:
        index, outcome, received, quick = Notice(*message)  # type: ignore[arg-type]
        loan = self._loans[index]
        if outcome != Outcome.KEPT:
            del self._loans[index]
            self._free.append(index)
        if outcome in (Outcome.FULL, Outcome.STOPPING):
            if not loan.answered.done():
                loan.answered.set_result(Refusal.FULL if outcome == Outcome.FULL else Refusal.GONE)
            return
        if loan.answered.done():
            self._seat.kept -= 1
        else:
            loan.transport.detach()
            loan.answered.set_result(None)
        if outcome == Outcome.KEPT:
            self._seat.kept += 1
        elif outcome == Outcome.RETURNED:
            streak = loan.streak // 2 if quick < 0 else min(loan.streak + quick, _LONGEST_STREAK)
            self._adopt(loan.transport.sock, received, streak)
        else:
            self._close(loan.transport.sock)
