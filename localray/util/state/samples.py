"""Gathers the metrics of a cluster's processes."""

from dataclasses import dataclass, field
from itertools import accumulate

import msgspec

from localray.client import portability
from localray.protocol import messages as m
from localray.util.state.source import Ask, connect


@dataclass(frozen=True)
class Sample:
    """One metric's value in one process, for one combination of tags.

    A histogram's `value` is the sum of its values, and `buckets` maps each boundary to the number
    of values up to it. The last boundary is infinity.
    """

    name: str
    kind: str
    description: str
    tags: dict[str, str]
    worker_id: str
    value: float
    buckets: dict[float, int] = field(default_factory=dict)


def collect_metrics(address: str | None = None, timeout: float = 30) -> list[Sample]:
    """The current value of each metric in every process, by name.

    The cluster is chosen as in the state API.
    """
    portability.note("util.collect_metrics")
    with connect(address, timeout) as ask:
        return _samples({answer.reporter: answer.metrics for answer in ask(m.ListMetrics())})


def scrape(ask: Ask) -> list[Sample]:
    """These include the last values of processes that are silent, or have ended lately."""
    unpack = msgspec.msgpack.Decoder(list[m.MetricValues]).decode
    return _samples(
        {
            each.reporter: unpack(each.totals) + (unpack(each.gauges) if each.gauges else [])
            for each in ask(m.ScrapeMetrics())
        }
    )


def _samples(processes: dict[bytes, list[m.MetricValues]]) -> list[Sample]:
    samples = [
        Sample(
            metric.name,
            metric.kind,
            metric.description,
            dict(zip(metric.tag_keys, tags, strict=True)),
            reporter.hex(),
            value,
            dict(zip(metric.boundaries, map(int, accumulate(counts)), strict=True)),
        )
        for reporter, metrics in processes.items()
        for metric in metrics
        for tags, (value, *counts) in metric.series
    ]
    return sorted(samples, key=lambda sample: (sample.name, sample.kind))
