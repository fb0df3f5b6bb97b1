"""Measures a task's run time against its `timeout`. See also `client/calls/timeouts.py`."""

from __future__ import annotations

import math
from collections.abc import Callable

from localray.client.calls.timeouts import Alarms
from localray.core.clock import now
from localray.protocol.messages import TimeLeft
from localray.worker.mailbox import Channel


class Stopwatch:
    def __init__(
        self,
        alarms: Alarms,
        channel: Channel,
        call: bytes,
        seconds: float,
        on_overdue: Callable[[], object],
    ) -> None:
        self._alarms = alarms
        self._channel = channel
        self._call = call
        self._left = seconds
        self._on_overdue = on_overdue
        self._started = 0.0

    def is_overdue(self) -> bool:
        """Whether the time had run out when the clock was last stopped."""
        return self._left <= 0

    def start(self) -> None:
        self._channel.reply((TimeLeft(self._call, self._left),))
        self._started = now()
        self._alarms.set(self._call, self._left, self._on_overdue)

    def stop(self) -> None:
        has_rung = not self._alarms.clear(self._call)
        self._left = 0 if has_rung else self._left - (now() - self._started)

    def pause(self) -> None:
        self.stop()
        self._channel.reply((TimeLeft(self._call, math.inf),))
