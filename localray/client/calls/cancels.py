"""Keeps later calls from overtaking the cancel of a concurrent actor's call. On the reactor.

A cancel goes through control, and from each actor on to the next, while a call goes straight. A
call that releases what the cancelled one waits for would arrive first, and so let it finish.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from localray.transport.reactor import Reactor

# An actor that holds the GIL cannot answer. Calls wait for it at most twice this many seconds.
_PATIENCE = 1.0

Callback = Callable[[], object]


class CancelsUnderWay:
    def __init__(self, reactor: Reactor, on_change: Callable[[bool], object]) -> None:
        """`on_change` is told whether any is under way."""
        self._reactor = reactor
        self._on_change = on_change
        self._count = 0
        self._unanswered: set[int] = set()
        # By its number: each cancel since the oldest unanswered one, and what was to follow it.
        self._line: OrderedDict[int, list[Callback]] = OrderedDict()
        self._has_timer = False

    def __bool__(self) -> bool:
        return bool(self._line)

    def add(self) -> Callback:
        """Returns what to call once the cancel has arrived."""
        self._count += 1
        self._unanswered.add(self._count)
        self._line[self._count] = []
        self._on_change(True)
        self._set_timer()
        return partial(self._on_arrived, self._count)

    def after_all(self, callback: Callback) -> None:
        """Call it once those that are under way now have arrived."""
        self._line[self._count].append(callback)

    def _on_arrived(self, number: int) -> None:
        self._unanswered.discard(number)
        while self._line and next(iter(self._line)) not in self._unanswered:
            callbacks = self._line.popitem(last=False)[1]
            self._on_change(bool(self._line))
            for callback in callbacks:
                callback()

    def _set_timer(self) -> None:
        if self._line and not self._has_timer:
            self._has_timer = True
            self._reactor.call_later(_PATIENCE, self._give_up, self._count)

    def _give_up(self, last: int) -> None:
        self._has_timer = False
        self._unanswered = {number for number in self._unanswered if number > last}
        self._on_arrived(last)
        self._set_timer()
