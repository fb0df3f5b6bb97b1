"""Puts one question to many peers, and waits for their answers for a while."""

from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import TypeVar

from localray.core.clock import Clock
from localray.protocol.messages import Request
from localray.protocol.peer import Peer

R = TypeVar("R")

_MOST_OVERDUE = 16  # A peer that owes this many answers is asked no more until it gives one.


class Polls:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._deadlines: dict[Callable[[], None], float] = {}  # Each key ends its poll.
        self._overdue: Counter[Peer] = Counter()

    def ask(
        self,
        peers: Iterable[Peer],
        request: Request[R],
        timeout: float,
        done: Callable[[list[R]], object],
    ) -> None:
        """`done` is called once, without the answers of those who are gone or too slow."""
        silent = dict.fromkeys(peer for peer in peers if self._overdue[peer] < _MOST_OVERDUE)
        answers: list[R] = []

        def finish() -> None:
            if self._deadlines.pop(finish, None) is not None:
                self._overdue.update(list(silent))
                in_time = answers[:]
                answers.clear()  # The requests of the silent keep this list alive.
                done(in_time)

        def on_answer(peer: Peer, answer: R) -> None:
            if finish in self._deadlines:
                answers.append(answer)
            cross_off(peer)

        def cross_off(peer: Peer) -> None:
            del silent[peer]
            if finish not in self._deadlines:
                self._overdue[peer] -= 1
                if not self._overdue[peer]:
                    del self._overdue[peer]
            elif not silent:
                finish()

        self._deadlines[finish] = self._clock() + timeout
        for peer in list(silent):
            # Each connection writes its own token into the request, so each needs a copy.
            peer.request(copy(request), partial(on_answer, peer), partial(cross_off, peer))
        if not silent:
            finish()

    def is_overdue(self, peer: Peer) -> bool:
        """Whether it still owes the answer to a poll that has ended."""
        return peer in self._overdue

    def tick(self) -> None:
        for finish, deadline in list(self._deadlines.items()):
            if deadline < self._clock():
                finish()
