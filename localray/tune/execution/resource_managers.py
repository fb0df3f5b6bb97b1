"""Ways to set a trial's resources aside."""

from __future__ import annotations

from collections import Counter
from typing import Any, Protocol

import localray
from localray.training.resources import PlacementGroupFactory

_SLACK = 1e-6  # Sums of fractions are not exact.


class Reservation(Protocol):
    needs: PlacementGroupFactory
    # A ref to wait on, if there is one. It becomes None once `is_granted` has found it ready.
    signal: localray.ObjectRef[Any] | None

    def is_granted(self) -> bool: ...

    def actor_options(self) -> dict[str, Any]: ...

    def node_ids(self) -> list[str]:
        """Where the resources are, if they are set aside on certain nodes."""

    def release(self) -> None: ...


class ResourceManager(Protocol):
    def reserve(self, needs: PlacementGroupFactory) -> Reservation: ...


class PlacementGroupResourceManager:
    """A placement group for each trial, so that several drivers can share a cluster."""

    def reserve(self, needs: PlacementGroupFactory) -> Reservation:
        return _Group(needs) if needs.bundles else _Share(needs, Counter())


class FixedResourceManager:
    """Counts in the driver, as if it had the cluster to itself."""

    def __init__(self, total_resources: dict[str, float] | None = None) -> None:
        self._free = Counter(total_resources or localray.cluster_resources())

    def reserve(self, needs: PlacementGroupFactory) -> Reservation:
        return _Share(needs, self._free)


class ClusterSize:
    """What a scheduler has to share out among its trials."""

    def get_num_cpus(self) -> float:
        return localray.cluster_resources().get("CPU", 0)

    def get_num_gpus(self) -> float:
        return localray.cluster_resources().get("GPU", 0)


class _Group:
    def __init__(self, needs: PlacementGroupFactory) -> None:
        self.needs = needs
        self._group = needs.to_placement_group()
        self.signal: localray.ObjectRef[Any] | None = self._group.ready()

    def is_granted(self) -> bool:
        if self.signal is not None and localray.wait([self.signal], timeout=0)[0]:
            localray.get(self.signal)  # It raises if the group or the runtime is gone.
            self.signal = None
        return self.signal is None

    def actor_options(self) -> dict[str, Any]:
        from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(
            self._group,
            placement_group_bundle_index=-1 if self.needs.head_bundle_is_empty else 0,
            placement_group_capture_child_tasks=True,
        )
        return {**_head_options(self.needs), "scheduling_strategy": strategy}

    def node_ids(self) -> list[str]:
        return list(localray.util.placement_group_table(self._group)["bundles_to_node_id"].values())

    def release(self) -> None:
        localray.util.remove_placement_group(self._group)


class _Share:
    def __init__(self, needs: PlacementGroupFactory, free: Counter[str]) -> None:
        self.needs = needs
        self.signal: localray.ObjectRef[Any] | None = None
        self._free = free
        self._granted = False

    def is_granted(self) -> bool:
        wanted: dict[str, Any] = self.needs.required_resources
        if not self._granted and _fits(wanted, self._free):
            self._free.subtract(wanted)
            self._granted = True
        return self._granted

    def actor_options(self) -> dict[str, Any]:
        return _head_options(self.needs)

    def node_ids(self) -> list[str]:
        return []

    def release(self) -> None:
        if self._granted:
            self._free.update(self.needs.required_resources)
            self._granted = False


def why_infeasible(needs: PlacementGroupFactory, nodes: list[dict[str, float]]) -> str | None:
    """What keeps these nodes from holding a trial even when they are idle, if that is evident."""
    total = needs.required_resources
    for bundle in [total] if needs.strategy == "STRICT_PACK" else needs.bundles:
        if not any(_fits(bundle, node) for node in nodes):
            most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in bundle}
            return f"no node can hold {bundle}: the most on any node is {most}"
    supply = {name: sum(node.get(name, 0) for node in nodes) for name in total}
    if not _fits(total, supply):
        return f"its bundles add up to {total}, and the whole cluster has {supply}"
    if needs.strategy == "STRICT_SPREAD" and len(needs.bundles) > len(nodes):
        return f"STRICT_SPREAD needs {len(needs.bundles)} nodes, and there are {len(nodes)}"
    return None


def _fits(wanted: dict[str, float], supply: Any) -> bool:
    return all(amount <= supply.get(name, 0) + _SLACK for name, amount in wanted.items())


def _head_options(needs: PlacementGroupFactory) -> dict[str, Any]:
    bundle = needs.head_bundle
    return {
        "num_cpus": bundle.pop("CPU", 0),
        "num_gpus": bundle.pop("GPU", 0),
        "memory": bundle.pop("memory", None),
        "resources": bundle,
    }
