"""Hands this process's metrics to control, where a scrape finds them even after our end."""

from functools import partial

import msgspec

from localray.client.context import Context
from localray.client.control import ControlClient
from localray.client.metrics import table
from localray.protocol import messages as m

_DELAY = 1.0  # Seconds of recording that a crash of this process can lose.


class Depositor:
    def __init__(self, control: ControlClient, context: Context) -> None:
        self._control = control
        self._context = context
        self._is_in_charge = False
        control.handle(m.FlushMetrics, self._answer)

    def take_charge(self) -> None:
        """In local mode several clients share the table, and only the driver deposits it."""
        self._is_in_charge, reactor = True, self._control.reactor
        table.has_news = True  # Another cluster may have had the values so far.
        if self._context.config.enable_metrics_collection:
            table.on_news = partial(reactor.call_soon, reactor.call_later, _DELAY, self.flush)
            reactor.call_soon(self.flush)

    def close(self) -> None:
        if self._is_in_charge:
            self._is_in_charge, table.on_news = False, None

    def flush(self) -> None:
        """On the reactor's thread."""
        if not (self._is_in_charge and table.has_news):
            return
        table.has_news = False  # Before the copy, so that a value recorded meanwhile is news.
        for process in table.report(self._context.id):
            totals = [metric for metric in process.metrics if metric.kind != "gauge"]
            gauges = [metric for metric in process.metrics if metric.kind == "gauge"]
            packed = map(msgspec.msgpack.encode, (totals, gauges))
            self._control.send(m.DepositMetrics(process.reporter, *packed))

    def _answer(self, request: m.FlushMetrics) -> None:
        self.flush()
        self._control.reply(request, None)
