"""Holds a replica to its `max_ongoing_requests`, however many callers it has."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

from localray.serve.board import LOAD, Board
from localray.serve.gauge import Gauge

_RESERVATION = 0.05  # Seconds that a slot is kept for a router which has been invited.


class Slots:
    """Only the replica's loop uses it.

    A call that finds no slot is refused, and its router asks to be invited when there is one. A
    connection waits in `parked` instead. A slot that becomes free goes straight to one of those,
    so a newcomer never overtakes them.
    """

    def __init__(self, board: Board) -> None:
        self.limit = 0
        self.taken = 0  # The count includes the slots that are reserved for invited calls.
        self.releases = 0
        self.is_closed = False
        self.ongoing = Gauge()
        # Each of these is called once a slot has been taken for it.
        self.parked: deque[Callable[[], object]] = deque()
        self._numbers = board.numbers
        self._routers: deque[asyncio.Future[bool]] = deque()
        self._reservations: deque[asyncio.TimerHandle] = deque()
        self._is_handing_out = False

    def take(self, is_invited: bool = False) -> bool:
        if self.is_closed:
            return False
        if is_invited and self._reservations:
            self._reservations.popleft().cancel()
            return True
        if self.taken >= self.limit:
            return False
        self.take_anyway()
        return True

    def take_anyway(self) -> None:
        self.taken += 1
        self._publish()

    def release(self) -> None:
        self.taken -= 1
        self.releases += 1
        if self.parked or self._routers:
            self.hand_out()
        self._publish()

    async def invitation(self) -> bool:
        """Waits for a free slot, and says whether it is reserved for the next invited call."""
        if self.is_closed:
            return False
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._routers.append(turn)
        self.hand_out()
        return await turn

    def hand_out(self) -> None:
        # A connection may release its slot as soon as it gets it, which leads back here.
        if self._is_handing_out:
            return
        self._is_handing_out = True
        try:
            while self.taken < self.limit and (self._routers or self.parked):
                if not self._routers:
                    self.taken += 1
                    self.parked.popleft()()
                elif not (turn := self._routers.popleft()).done():
                    self.taken += 1
                    self._reservations.append(turn.get_loop().call_later(_RESERVATION, self._lapse))
                    turn.set_result(True)
        finally:
            self._is_handing_out = False

    def close(self) -> None:
        self.is_closed = True
        while self._routers:
            if not (turn := self._routers.popleft()).done():
                turn.set_result(False)

    def _lapse(self) -> None:
        self._reservations.popleft()
        self.release()

    def _publish(self) -> None:
        self._numbers[LOAD] = load = self.taken + len(self.parked)
        self.ongoing.set(load)
