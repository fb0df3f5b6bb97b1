"""The metrics that each process has last handed in, undecoded, for the Prometheus endpoint.

A task's worker or a short job may come and go between two scrapes, so its values outlast it. A
gauge says how things are now, so those of a process that has ended are served only once.
"""

from dataclasses import dataclass

from localray.control.recent import Recent
from localray.core.clock import Clock
from localray.protocol.messages import DepositMetrics

SECONDS_KEPT = 150  # Prometheus scrapes once a minute unless it is told otherwise.
_ENDED_KEPT, _ENDED_BYTES = 10_000, 2**24


@dataclass
class _Ended:
    deposit: DepositMetrics
    expiry: float


class Deposits:
    def __init__(self, clock: Clock) -> None:
        self.living: dict[bytes, DepositMetrics] = {}  # By client.
        self._ended: Recent[bytes, _Ended] = Recent(_ENDED_KEPT, _ENDED_BYTES)  # By reporter.
        self._clock = clock

    def forget(self, client: bytes) -> None:
        if deposit := self.living.pop(client, None):
            ended = _Ended(deposit, self._clock() + SECONDS_KEPT)
            self._ended.add(deposit.reporter, ended, len(deposit.gauges) + len(deposit.totals))

    def serve(self) -> list[DepositMetrics]:
        found, moment = {}, self._clock()
        for ended in self._ended.values():
            if moment < ended.expiry:
                found[ended.deposit.reporter] = deposit = ended.deposit
                ended.deposit = DepositMetrics(deposit.reporter, deposit.totals)
        # A driver that has joined again goes on counting from where it was.
        return list((found | {each.reporter: each for each in self.living.values()}).values())
