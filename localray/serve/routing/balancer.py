"""Decides which replica gets which request, and which requests wait. It does no I/O."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable
from hashlib import blake2b
from itertools import islice

from localray.serve.board import LOAD, Board
from localray.serve.specs import Address

MODEL_PATIENCE = 1.0  # Seconds that a request waits for a replica which has its model loaded.
_LOOK_AHEAD = 256  # A request may overtake this many others that wait for particular replicas.
_MOST_MODELS = 1024  # The router remembers this many model ids of a replica that reports none.


class Seat:
    """What one router knows of one replica."""

    def __init__(self, address: Address, board: Board | None) -> None:
        self.address = address
        self.board = board
        # It includes the models for which this router has just sent the replica requests.
        self.models = set(address.models)
        self.running = 0  # It counts the requests of this router only.
        # It counts the lent connections from which the replica reads requests by itself.
        self.kept = 0
        # The replica has refused a request, because other routers have filled it.
        self.is_full = False
        # The replica has had room since then, and reserves a slot for this router's next request.
        self.is_invited = False
        self.is_gone = False

    @property
    def has_room(self) -> bool:
        return self.running < self.address.limit and not (self.is_full or self.is_gone)

    def load(self) -> float:
        ours = self.running + self.kept
        return max(ours, self.board.numbers[LOAD]) if self.board else ours


class Ticket:
    """A request, from when it is submitted until a replica has finished with it."""

    model_id = ""
    session_id = ""
    submitted_at = 0.0

    def start(self, seat: Seat, is_invited: bool) -> None:
        """Send the request. It has the seat until the router is told to release it or retry."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        """Fail the request, which no replica will take."""
        raise NotImplementedError


Assignment = tuple[Ticket, Seat, bool]  # The last says whether it takes up an invitation.


class Balancer:
    def __init__(self) -> None:
        self.seats: deque[Seat] = deque()
        self.queue: deque[Ticket] = deque()
        self.max_queued = -1

    def update(self, replicas: Iterable[Address], board_of: Callable[[str], Board | None]) -> None:
        known = {seat.address.id: seat for seat in self.seats}
        seats = []
        for address in replicas:
            seat = known.get(address.id) or Seat(address, board_of(address.board))
            if address.models != seat.address.models:
                seat.models = set(address.models)
            seat.address = address
            seats.append(seat)
        # Otherwise every router would send its first request to the same replica.
        self.seats = deque(random.sample(seats, len(seats)))

    def assign(self, now: float) -> list[Assignment]:
        """Take from the queue, oldest first, each request that some replica has room for."""
        assigned = []
        while self.queue and (free := [seat for seat in self.seats if seat.has_room]):
            for ticket in islice(self.queue, _LOOK_AHEAD):
                if seat := self._choose(ticket, free, now):
                    break
            else:
                break
            self.queue.remove(ticket)
            self.seats.rotate()  # Replicas that are equally busy take turns.
            seat.running += 1
            assigned.append((ticket, seat, seat.is_invited))
            seat.is_invited = False
        return assigned

    def overflow(self) -> list[Ticket]:
        """Take from the queue the newest requests that it has no room for."""
        excess = len(self.queue) - self.max_queued if self.max_queued >= 0 else 0
        return [self.queue.pop() for _ in range(excess)]

    def _choose(self, ticket: Ticket, free: list[Seat], now: float) -> Seat | None:
        if ticket.session_id:
            living = (seat for seat in self.seats if not seat.is_gone)
            home = max(living, key=lambda seat: _affinity(ticket.session_id, seat))
            return home if home.has_room else None
        if ticket.model_id:
            return self._choose_for_model(ticket, free, now)
        return free[0] if len(free) == 1 else min(free, key=Seat.load)

    def _choose_for_model(self, ticket: Ticket, free: list[Seat], now: float) -> Seat | None:
        model = ticket.model_id
        if holders := [seat for seat in free if model in seat.models]:
            return min(holders, key=Seat.load)
        is_loaded = any(model in seat.models and not seat.is_gone for seat in self.seats)
        if is_loaded and now < ticket.submitted_at + MODEL_PATIENCE:
            return None
        seat = min(free, key=lambda seat: (len(seat.models), _affinity(model, seat)))
        if len(seat.models) >= _MOST_MODELS:
            seat.models.clear()
        seat.models.add(model)
        return seat


def _affinity(key: str, seat: Seat) -> bytes:
    """Rendezvous hashing: all routers agree, and a key moves only if its replica comes or goes."""
    return blake2b((seat.address.id + key).encode("utf-8", "surrogatepass")).digest()
