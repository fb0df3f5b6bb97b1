"""Finds the moment at which an actor can leave a draining node with the least harm.

A call that is running may be waiting for a later one, and the calls that the actor has submitted
end with it. So it goes on serving until those are done, or until its patience is.
"""

import math
from collections.abc import Callable, Collection

from localray.client.client import Client
from localray.core.clock import now
from localray.protocol.messages import Move

POLL = 0.01


class Mover:
    def __init__(
        self, client: Client, running: Collection[bytes], stop_serving: Callable[[], object]
    ) -> None:
        self._client = client
        self._running = running  # The calls of a concurrent actor.
        self._stop_serving = stop_serving
        self._until = math.inf  # Until the first order.
        client.control.handle(Move, self._on_order)

    def awaits_own_calls(self) -> bool:
        """From the main thread."""
        return now() < self._until and self._client.control.block(
            lambda answer: answer(self._has_own_calls())
        )

    def _on_order(self, order: Move) -> None:
        """A further order can only shorten the patience."""
        is_first, self._until = self._until == math.inf, min(self._until, now() + order.patience)
        if is_first:
            self._look(list(self._running))

    def _look(self, earlier: list[bytes]) -> None:
        earlier = [call for call in earlier if call in self._running]
        if now() < self._until and (earlier or self._has_own_calls()):
            self._client.reactor.call_later(POLL, self._look, earlier)
        else:
            self._stop_serving()

    def _has_own_calls(self) -> bool:
        """It leaves out those of a running call, which ends first, and those to this very actor."""
        context = self._client.context
        assert context.actor
        for task in self._client.tasks.unfinished.values():
            parent, callee = task.parent, task.template.actor
            is_nested = parent and (parent is context.main_call or parent.id in self._running)
            if not (is_nested or (callee and callee.id == context.actor.id)):
                return True
        return False
