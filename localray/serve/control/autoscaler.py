"""Decides how many replicas one deployment should have. It does no I/O."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container, Iterable
from statistics import fmean
from typing import NamedTuple

from localray.serve.config import AggregationFunction, AutoscalingConfig, AutoscalingContext
from localray.serve.specs import DeploymentID, ReplicaID, Report

_STALE = 5  # Seconds after which the report of a router that may have died is dropped.
_AGGREGATES = {
    AggregationFunction.MEAN: fmean,
    AggregationFunction.MAX: max,
    AggregationFunction.MIN: min,
}


class TimeStampedValue(NamedTuple):
    timestamp: float
    value: float


class _Load(NamedTuple):
    at: float
    queued: float
    running: float


class Autoscaler:
    def __init__(self) -> None:
        self._routers: dict[str, _Load] = {}
        self._samples: deque[_Load] = deque()
        self._metrics: dict[str, dict[ReplicaID, list[TimeStampedValue]]] = {}
        self._direction = 0  # In which the policy has wanted to go, ever since `_since`.
        self._since = 0.0
        self._scaled_at: dict[int, float] = {}  # By direction.

    def hear_router(self, router: str, queued: float, running: float, now: float) -> None:
        self._routers[router] = _Load(now, queued, running)

    def hear_replica(self, replica: ReplicaID, report: Report, now: float) -> None:
        for name, value in report.metrics.items():
            series = self._metrics.setdefault(name, {}).setdefault(replica, [])
            series.append(TimeStampedValue(now, value))

    def observe(
        self,
        id: DeploymentID,
        config: AutoscalingConfig,
        target: int,
        reports: dict[ReplicaID, Report],
        now: float,
    ) -> AutoscalingContext:
        """Take a sample, given the reports of the running replicas, and sum up the recent ones."""
        self._routers = {k: load for k, load in self._routers.items() if load.at > now - _STALE}
        # Routers miss what a replica reads from a kept connection, and a replica misses the calls
        # that wait for its loop. Each count is thus a lower bound.
        running = max(
            sum(load.running for load in self._routers.values()),
            sum(report.ongoing for report in reports.values()),
        )
        samples, horizon = self._samples, now - config.look_back_period_s
        samples.append(_Load(now, sum(load.queued for load in self._routers.values()), running))
        while samples[0].at < horizon:
            samples.popleft()
        self._forget_metrics(reports, horizon)

        def aggregate(values: Iterable[float]) -> float:
            return _AGGREGATES[config.aggregation_function](values)  # type: ignore[operator, no-any-return]

        return AutoscalingContext(
            deployment_id=id,
            deployment_name=id.name,
            app_name=id.app_name,
            current_num_replicas=len(reports),
            target_num_replicas=target,
            running_replicas=list(reports),
            total_num_requests=aggregate(each.queued + each.running for each in samples),
            total_queued_requests=aggregate(each.queued for each in samples),
            aggregated_metrics={
                name: {id: aggregate(p.value for p in series) for id, series in table.items()}
                for name, table in self._metrics.items()
            },
            raw_metrics=self._metrics,
            capacity_adjusted_min_replicas=config.min_replicas,
            capacity_adjusted_max_replicas=config.max_replicas,
            policy_state={},
            last_scale_up_time=self._scaled_at.get(1),
            last_scale_down_time=self._scaled_at.get(-1),
            current_time=now,
            config=config,
        )

    def decide(self, context: AutoscalingContext, wanted: int) -> int:
        """The new target, once what a policy wants has met the factors, bounds and delays."""
        config, target, now = context.config, context.target_num_replicas, context.current_time
        latest = self._samples[-1]
        if wanted > target:
            wanted = target + math.ceil((wanted - target) * config.get_upscaling_factor())
        elif wanted < target:
            wanted = target - max(1, int((target - wanted) * config.get_downscaling_factor()))
        # The last replica goes in a step of its own, and never while there are requests.
        least = 1 if target > 1 or latest.queued or (target and latest.running) else 0
        wanted = min(max(wanted, least, config.min_replicas), config.max_replicas)
        direction = (wanted > target) - (wanted < target)
        if direction != self._direction:
            self._direction, self._since = direction, now
        if not direction or now < self._since + _delay(config, target, wanted):
            return target
        self._direction, self._scaled_at[direction] = 0, now
        return wanted

    def _forget_metrics(self, running: Container[ReplicaID], horizon: float) -> None:
        """The newest value of a running replica stays, however old it is."""
        for name, table in list(self._metrics.items()):
            self._metrics[name] = {
                id: [point for point in series if point.timestamp >= horizon] or series[-1:]
                for id, series in table.items()
                if id in running
            }
            if not self._metrics[name]:
                del self._metrics[name]


def default_policy(context: AutoscalingContext) -> int:
    per_replica = context.config.target_ongoing_requests
    if not context.target_num_replicas and not context.total_queued_requests:
        return 0
    # A steady load is measured as a hair more or less than it is.
    needed = context.total_num_requests / per_replica
    return max(math.ceil(needed - 0.01), needed > 0)


def _delay(config: AutoscalingConfig, target: int, wanted: int) -> float:
    if wanted > target:
        return config.upscale_delay_s if target else 0
    if wanted == 0 and config.downscale_to_zero_delay_s is not None:
        return config.downscale_to_zero_delay_s
    return config.downscale_delay_s
