"""Sends a node's heartbeats. A node on another host than control's also notices if it is cut off.

Such a node ends itself once the last heartbeat that control answered is `cutoff` old. Control
heard that heartbeat later than it was sent, and waits longer still, so by the time that it moves
the node's actors elsewhere, they have stopped here.
"""

from collections.abc import Callable
from functools import partial

from localray.core.clock import now
from localray.core.config import Config
from localray.protocol.messages import Heartbeat
from localray.protocol.peer import ignore
from localray.protocol.specs import Access
from localray.transport import network
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

_CHECK_PERIOD = 0.25
_PROBE_TIMEOUT = 3.0
_PAUSE = 2.0  # A gap of this many seconds between checks means that the daemon itself was stopped.


class HeartbeatSender:
    def __init__(
        self,
        reactor: Reactor,
        access: Access,
        config: Config,
        node: bytes,
        control: Connection,
        on_cut_off: Callable[[str], object],
    ) -> None:
        self._reactor = reactor
        self._access = access
        self._node = node
        self._control = control
        self._on_cut_off = on_cut_off
        self._period = max(config.health_check_period_ms, 10) / 1000
        self._cutoff = config.cutoff
        # `_answered` is when the latest answered heartbeat was sent, not when its answer came.
        self._answered = self._checked = now()

    def start(self) -> None:
        self._beat()
        if self._control.is_remote:
            self._check()

    def _beat(self) -> None:
        if self._control.is_remote:
            self._ask(self._control)
        else:
            self._control.send(Heartbeat(self._node))
        self._reactor.call_later(self._period, self._beat)

    def _ask(self, connection: Connection) -> None:
        connection.request(Heartbeat(self._node), partial(self._on_answer, now()), ignore)

    def _on_answer(self, sent: float, is_alive: bool) -> None:
        self._answered = max(self._answered, sent)
        if not is_alive:
            self._on_cut_off("the cluster has given it up for dead")

    def _check(self) -> None:
        moment = now()
        if moment - self._checked > _PAUSE:
            # Control may have been stopped too, so leave time to ask it before giving up.
            self._answered = max(self._answered, moment - self._cutoff + _PAUSE)
        self._checked, silence = moment, moment - self._answered
        if silence > self._cutoff:
            self._on_cut_off(f"the head has not answered for {self._cutoff:g} seconds")
        elif silence > self._period + 2 * _CHECK_PERIOD:
            self._probe()
        self._reactor.call_later(_CHECK_PERIOD, self._check)

    def _probe(self) -> None:
        """TCP retransmits ever more rarely. A new connection sees at once that a link is back."""
        try:
            probe = network.connect(self._access, self._reactor, self._access.control)
        except OSError:
            return  # No descriptor is free, so the first connection has to do.
        self._ask(probe)
        self._reactor.call_later(_PROBE_TIMEOUT, probe.close)
