"""Makes the lost blocks of materialized datasets again, before a gang takes the GPUs for that."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import localray
from localray.data.methods.base import DatasetBase
from localray.data.sources import Stored
from localray.experimental import get_local_object_locations


def remake_lost_blocks(datasets: Iterable[Any]) -> None:
    """A task that runs again needs what it first had, and can overdraw only its CPUs."""
    steps = [each._node for each in datasets if isinstance(each, DatasetBase)]
    for step in steps:  # It grows as we go.
        steps += step.inputs
    refs = [span.ref for step in steps if isinstance(step, Stored) for span in step.spans]
    living = {node["NodeID"] for node in localray.nodes() if node["Alive"]}
    calls = [
        _read.remote(ref)
        for ref, place in get_local_object_locations(refs).items()
        if place["node_ids"] and living.isdisjoint(place["node_ids"])
    ]
    for call in calls:
        call.future()  # If a block cannot be made again, the rank that reads it says so.
    if calls:
        localray.wait(calls, num_returns=len(calls))


@localray.remote(num_cpus=0)
def _read(block: object) -> None:
    """Its argument is all that matters."""
