"""Reserves what a whole gang needs, or nothing."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import localray
from localray.core import labels
from localray.train.config import ScalingConfig
from localray.train.control.layout import how_many_fit
from localray.train.errors import UnusableRunError
from localray.training import variables
from localray.util.placement_group import PlacementGroup
from localray.util.pools.runtime_watch import RuntimeWatch
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_logger = logging.getLogger("localray.train")

_TRY = 1.0  # Seconds for which one size is tried.
_NODES = 60.0  # Seconds for which a cluster that has become too small may grow again.
_MOST_NAMED = 5


class Reservation(NamedTuple):
    size: int
    group: PlacementGroup | None  # None for workers that reserve nothing.


def is_placed(group: PlacementGroup) -> bool:
    return bool(localray.util.placement_group_table(group).get("state") == "CREATED")


class Placement:
    """A Tune trial that was given the trainer has reserved the `borrowed` group already."""

    def __init__(
        self, scaling: ScalingConfig, borrowed: PlacementGroup | None, patience: float
    ) -> None:
        self.runtime = RuntimeWatch()
        self._scaling, self._borrowed, self._patience = scaling, borrowed, patience
        self._nodes_timeout = variables.seconds("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", _NODES)
        self._hoped_for = 0  # The size for which the gang was last stopped, in order to grow.
        if not borrowed and (shortage := self._shortage()):
            raise UnusableRunError(
                f"{shortage} Ask for less in ScalingConfig, or give the cluster more: "
                "init(num_cpus=..., num_gpus=..., resources=...) sets what this machine offers."
            )

    def reserve(self, check: Callable[[], object]) -> Reservation:
        """Reserve room for a gang. `check` is called first and during the wait, and may raise."""
        check()
        scaling = self._scaling
        if self._borrowed or not scaling._bundle:
            return Reservation(scaling.max_workers, self._borrowed)
        for size in self._larger_sizes():
            if group := self._try(size, lambda waited: waited < _TRY):
                return Reservation(size, group)
        wait = _Wait(self._patience, self._nodes_timeout, scaling)

        def goes_on(waited: float) -> bool:
            check()
            return wait.go_on(waited, self._shortage())

        return Reservation(scaling.min_workers, self._try(scaling.min_workers, goes_on))

    def release(self, reservation: Reservation) -> None:
        if reservation.group and not self._borrowed and self.runtime.is_connected:
            localray.util.remove_placement_group(reservation.group)

    def can_grow(self, size: int) -> bool:
        """Whether a larger gang could start now.

        Free resources may be scattered over nodes, so a size that did not fit last time is not
        tried again.
        """
        affordable = self._affordable(held=size)
        if self._borrowed or affordable <= size or affordable == self._hoped_for:
            self._hoped_for *= affordable > size
            return False
        self._hoped_for = affordable
        return True

    def can_move(self, staying: int) -> bool:
        """Whether a new gang could start now, if `staying` workers' nodes are not draining."""
        return not self._shortage() and self._affordable(staying) >= self._scaling.min_workers

    def actor_options(self, reservation: Reservation, index: int) -> dict[str, Any]:
        bundle = self._scaling._bundle
        options = {
            "num_cpus": bundle.pop("CPU", 0),
            "num_gpus": bundle.pop("GPU", 0),
            "memory": bundle.pop("memory", None),
            "resources": bundle,
        }
        if reservation.group:
            strategy = PlacementGroupSchedulingStrategy(reservation.group, index)
            return {**options, "scheduling_strategy": strategy}
        selectors = self._scaling._selectors(reservation.size)
        return {"scheduling_strategy": "DEFAULT", **options} | (
            {"label_selector": selectors[index]} if selectors else {}
        )

    def _try(self, size: int, goes_on: Callable[[float], bool]) -> PlacementGroup | None:
        scaling, started = self._scaling, time.monotonic()
        self.runtime.check_connected()
        group = localray.util.placement_group(
            [scaling._bundle] * size,
            scaling.placement_strategy,
            lifetime="creator",  # A Tune trial that is killed cannot remove it.
            bundle_label_selector=scaling._selectors(size),
        )
        is_ready = False
        try:
            # The wait also times out if control is slow. Asking for the group's state keeps that
            # from being taken for a full cluster.
            while not (is_ready := group.wait(_TRY) or is_placed(group)):
                self.runtime.check_alive()
                if not goes_on(time.monotonic() - started):
                    break
        finally:
            if not is_ready:
                self.release(Reservation(size, group))
        return group if is_ready else None

    def _larger_sizes(self) -> Iterator[int]:
        """The sizes above the least that are worth a try, largest first."""
        # Tasks that have just ended may still seem to hold resources, so the first size assumes
        # that those will come back.
        most, least = self._affordable(held=self._scaling.max_workers), self._scaling.min_workers
        if most > least:
            yield most
            yield from range(min(most - 1, self._affordable(held=0)), least, -1)

    def _affordable(self, held: int) -> int:
        scaling = self._scaling
        free = how_many_fit(scaling._bundle, [localray.available_resources()])
        room = self._room(scaling._selectors(scaling.max_workers) or [{}])
        return int(min(scaling.max_workers, held + free, room))

    def _room(self, selectors: list[dict[str, str]]) -> float:
        """How many workers fit in the nodes that match any of the selectors."""
        rules = {labels.parse_selector("label_selector", selector) for selector in selectors}
        nodes = [
            node["Resources"]
            for node in localray.nodes()
            if node["Alive"] and not node["Draining"]
            if any(labels.matches(each, node["Labels"]) for each in rules)
        ]
        scaling = self._scaling
        return how_many_fit(scaling._bundle, nodes, scaling.placement_strategy) if nodes else 0

    def _shortage(self) -> str | None:
        """Why even an idle cluster could not hold the fewest workers, if that is so."""
        scaling = self._scaling
        selectors = scaling._selectors(scaling.min_workers) or [{}] * scaling.min_workers
        distinct = [dict(each) for each in {tuple(each.items()) for each in selectors}]
        demands = [([each], selectors.count(each)) for each in distinct]
        for chosen, count in demands + [(distinct, len(selectors))] * (len(distinct) > 1):
            if (room := self._room(chosen)) < count:
                total = localray.cluster_resources()
                supply = {name: total.get(name, 0) for name in scaling._bundle}
                where = f" on nodes labelled {chosen}" if any(chosen) else ""
                if scaling.placement_strategy.startswith("STRICT"):
                    where += f" with {scaling.placement_strategy}"
                aside = ", with the nodes that drain" if localray.util.draining_nodes() else ""
                return (
                    f"Training needs {count} worker{'s' * (count > 1)} of {scaling._bundle}{where},"
                    f" but the cluster has room for {room}. It has {supply} in all{aside}."
                )
        return None


class _Wait:
    """Decides how long to wait for room.

    A cluster that is only busy is waited for without a limit, as it is by a task. One that is too
    small gets `nodes_timeout` to grow.
    """

    def __init__(self, patience: float, nodes_timeout: float, scaling: ScalingConfig) -> None:
        self._next_word, self._nodes_timeout, self._scaling = patience, nodes_timeout, scaling
        self._large_enough_at = 0.0

    def go_on(self, waited: float, shortage: str | None) -> bool:
        if not shortage:
            self._large_enough_at = waited
        elif waited - self._large_enough_at >= self._nodes_timeout:
            raise TimeoutError(
                f"{shortage} No node has joined in {self._nodes_timeout:g} s. Add one and call "
                "fit() again, or let fewer workers train with num_workers=(least, most)."
            )
        if waited >= self._next_word:
            self._next_word = 4 * waited
            _logger.warning("Waiting to start the workers. %s", shortage or self._describe_use())
        return True

    def _describe_use(self) -> str:
        scaling, available = self._scaling, localray.available_resources()
        free = {name: available.get(name, 0) for name in scaling._bundle}
        holders = _actors_that_hold(scaling._bundle)
        return (
            f"They need {scaling.min_workers} times {scaling._bundle}, and other work leaves "
            f"{free} free. {f'These actors hold some: {holders}. ' if holders else ''}"
            "End some of that work, or use fewer workers. If Tune trials call fit(), limit them "
            "with max_concurrent_trials."
        )


def _actors_that_hold(resources: Iterable[str]) -> str:
    from localray.util import state

    try:
        actors = state.list_actors(filters=[("state", "=", "ALIVE")], limit=10_000, detail=True)
    except TimeoutError:  # A slow answer must not end the run.
        return ""
    holders = Counter(
        actor.name or actor.class_name
        for actor in actors
        if any((actor.required_resources or {}).get(name) for name in resources)
    )
    return ", ".join(f"{count} x {name}" for name, count in holders.most_common(_MOST_NAMED))
