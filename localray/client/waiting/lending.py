"""Lets others use a worker's CPUs while it waits. They may be what it is waiting for."""

from functools import partial

from localray.client.context import Context
from localray.client.control import ControlClient
from localray.core.resources import CPU, amount_of
from localray.protocol.messages import Blocked


class CpuLender:
    def __init__(self, control: ControlClient, context: Context) -> None:
        self._control = control
        self._reactor = control.reactor
        self._context = context

    def lend(self, waiter: object) -> bool:
        """Returns whether there was anything to lend. If so, call `take_back` after the wait."""
        context = self._context
        if not context.lease:
            return False
        context.has_blocked = True
        if context.actor and not amount_of(CPU, context.needs.resources):
            return False
        self._reactor.call_soon(self._set_blocked, context.lease, id(waiter), True)
        return True

    def take_back(self, waiter: object) -> None:
        self._reactor.call_soon(self._set_blocked, self._context.lease, id(waiter), False)

    def _set_blocked(self, lease: int, waiter: int, blocked: bool) -> None:
        """Only the waiter's id is kept, since one whose lease ends first stays until the next."""
        waiters = self._context.blocked_threads
        if lease == self._context.lease and blocked != (waiter in waiters):
            waiters ^= {waiter}
            if len(waiters) == blocked:  # The first to block, or the last to wake.
                # After the task queues have asked for workers, so that children get these CPUs.
                send = partial(self._control.send, Blocked(lease, blocked))
                self._reactor.before_sleep(send)
