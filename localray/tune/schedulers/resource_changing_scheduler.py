"""Changes the resources of trials while they run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import localray
from localray.training.checks import check_count, check_metric, check_mode, check_number
from localray.training.nested import flatten
from localray.training.resources import PlacementGroupFactory, as_factory
from localray.tune.objective import Objective
from localray.tune.saving import Rebuildable
from localray.tune.schedulers.base import History, Result, TrialControl, TrialScheduler
from localray.tune.schedulers.named import as_scheduler

if TYPE_CHECKING:
    from localray.tune.trial import Trial

__all__ = ["DistributeResources", "DistributeResourcesToTopJob", "ResourceChangingScheduler"]

Amounts = dict[str, float]

_SHARED = ("CPU", "GPU")
_SLACK = 1e-9  # For quotients that should be whole numbers.


class DistributeResources(Rebuildable):
    """Shares the cluster's free CPUs and GPUs evenly among the unfinished trials.

    A trial never has less than it began with, and grows only in the resources that it began with.
    It grows by steps of `increase_by`, at most `increase_by_times` of them if that is 1 or more.
    With `add_bundles` each step is a further bundle, by default like those that it began with.
    Without, its one bundle grows, by default one CPU or GPU at a time. `reserve_resources` are
    never handed out.
    """

    def __init__(
        self,
        add_bundles: bool = False,
        increase_by: Mapping[str, float] | None = None,
        increase_by_times: int = -1,
        reserve_resources: Mapping[str, float] | None = None,
    ) -> None:
        check_count("increase_by_times", increase_by_times, at_least=-(2**63))
        self.add_bundles = add_bundles
        self.increase_by = _amounts("increase_by", increase_by)
        self.increase_by_times = increase_by_times
        self.reserve_resources = _amounts("reserve_resources", reserve_resources)
        if increase_by and not self.increase_by:
            raise ValueError(f"increase_by must have an amount above 0, but got {increase_by!r}.")

    def __call__(
        self,
        tune_controller: TrialControl,
        trial: Trial,
        result: Result,
        scheduler: ResourceChangingScheduler,
    ) -> PlacementGroupFactory | None:
        """What the trial should have now."""
        base = scheduler.base_trial_resources or as_factory({})
        if not self.add_bundles and len(base.bundles) != 1:
            raise ValueError(
                f"Without add_bundles, a trial must have one bundle, but has {len(base.bundles)}."
            )
        nodes = [node["Resources"] for node in localray.nodes() if node["Alive"]]
        total: Counter[str] = Counter()
        for node in nodes:
            total.update(node)
        total.subtract(self.reserve_resources)
        others = [other for other in tune_controller.get_live_trials() if other is not trial]
        limits = self._limits(dict(total), trial, others, scheduler)
        for other in others:
            total.subtract(_held_by(other))
        allowed = {name: min(limit, total[name]) for name, limit in limits.items()}
        # Only what fits on some node is offered, or the trial would wait for ever.
        if self.add_bundles:
            return self._with_bundles(base, allowed, nodes)
        options = (self._grown(base, allowed, node) for node in nodes if _fits(base, node))
        return max(options, key=_size, default=None)

    def _limits(self, total: Amounts, trial: Trial, others: list[Trial], scheduler: Any) -> Amounts:
        """The most that the trial may have, however much is free."""
        return {name: math.ceil(amount / (len(others) + 1)) for name, amount in total.items()}

    def _steps(self, step: Amounts, used: Amounts, allowed: Amounts) -> int:
        rooms = ((allowed.get(name, 0) - used.get(name, 0)) / size for name, size in step.items())
        count = max(math.floor(min(rooms) + _SLACK), 0)
        is_capped = self.increase_by and self.increase_by_times >= 1
        return min(count, self.increase_by_times) if is_capped else count

    def _grown(
        self, base: PlacementGroupFactory, allowed: Amounts, node: Amounts
    ) -> PlacementGroupFactory:
        bundle = base.bundles[0]
        allowed = {name: min(amount, node.get(name, 0)) for name, amount in allowed.items()}
        singles = [{name: 1.0} for name in _SHARED if name in bundle]
        for step in [self.increase_by] if self.increase_by else singles:
            count = self._steps(step, bundle, allowed)
            for name, size in step.items():
                bundle[name] = bundle.get(name, 0) + count * size
        return _like(base, [bundle])

    def _with_bundles(
        self, base: PlacementGroupFactory, allowed: Amounts, nodes: list[Amounts]
    ) -> PlacementGroupFactory:
        if not base.bundles:
            return base
        step = self.increase_by or base.bundles[-1]
        count = self._steps(step, base.required_resources, allowed)
        count = min(count, _room_for(step, base, nodes))
        return _like(base, base.bundles + [step] * count)


class DistributeResourcesToTopJob(DistributeResources):
    """Gives all free CPUs and GPUs to the best trial. Those that were best before keep theirs.

    `metric` and `mode` are the scheduler's unless given. See DistributeResources for the rest.
    """

    def __init__(
        self,
        add_bundles: bool = False,
        increase_by: Mapping[str, float] | None = None,
        increase_by_times: int = -1,
        reserve_resources: Mapping[str, float] | None = None,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(add_bundles, increase_by, increase_by_times, reserve_resources)
        check_metric(metric)
        check_mode(mode)
        self.metric, self.mode = metric, mode

    def _limits(self, total: Amounts, trial: Trial, others: list[Trial], scheduler: Any) -> Amounts:
        metric, mode = self.metric or scheduler.metric, self.mode or scheduler._mode
        objective = Objective(metric, mode, type(self).__name__)

        def score(one: Trial) -> float:
            known = objective.peek(flatten(one.last_result))
            return -math.inf if known is None else known

        is_best = all(score(trial) >= score(other) for other in others)
        return total if is_best else _held_by(trial)


def _amounts(name: str, given: Mapping[str, float] | None) -> Amounts:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{name} must be a dict, such as {{'CPU': 1}}, but got {given!r}.")
    for resource, amount in (given or {}).items():
        check_number(f"{name}[{resource!r}]", amount, at_least=0)
    return {resource: amount for resource, amount in (given or {}).items() if amount}


def _held_by(trial: Trial) -> Amounts:
    factory = trial.placement_group_factory
    return factory.required_resources if factory else {}


def _fits(factory: PlacementGroupFactory, node: Amounts) -> bool:
    return all(node.get(name, 0) >= amount for name, amount in factory.required_resources.items())


def _size(factory: PlacementGroupFactory) -> tuple[float, float]:
    return factory.required_resources.get("GPU", 0), factory.required_resources.get("CPU", 0)


def _room_for(step: Amounts, base: PlacementGroupFactory, nodes: list[Amounts]) -> int:
    """How many bundles of `step` an empty cluster holds beside those of `base`."""

    def copies(bundle: Amounts, node: Amounts) -> int:
        return math.floor(min(node.get(name, 0) / size for name, size in bundle.items()) + _SLACK)

    free = [dict(node) for node in nodes]
    if base.strategy == "STRICT_SPREAD":
        return max(sum(copies(step, node) > 0 for node in free) - len(base.bundles), 0)
    if base.strategy == "STRICT_PACK":
        free = [max(free, key=lambda node: (_fits(base, node), copies(step, node)))]
    for bundle in base.bundles:
        if (home := next((node for node in free if copies(bundle, node)), None)) is None:
            return 0
        for name, size in bundle.items():
            home[name] -= size
    return sum(copies(step, node) for node in free)


def _like(base: PlacementGroupFactory, bundles: list[Amounts]) -> PlacementGroupFactory:
    return PlacementGroupFactory([{}] * base.head_bundle_is_empty + bundles, base.strategy)


_EVENLY = DistributeResources()


class ResourceChangingScheduler(TrialScheduler):
    """Follows `base_scheduler`, and after each result asks a function what the trial should have.

    `resources_allocation_function(tune_controller, trial, result, scheduler)` returns a
    PlacementGroupFactory, or None for no change. A trial whose resources change is paused, and
    goes on from its latest checkpoint in a new process. All trials must begin with equal resources.
    """

    def __init__(
        self,
        base_scheduler: TrialScheduler | None = None,
        resources_allocation_function: Callable[..., Any] | None = _EVENLY,
    ) -> None:
        if not (resources_allocation_function is None or callable(resources_allocation_function)):
            raise TypeError(
                "resources_allocation_function must be a function or None, but got "
                f"{resources_allocation_function!r}."
            )
        self._base_scheduler = as_scheduler(base_scheduler)
        self._allocate = resources_allocation_function
        self._base_trial_resources: PlacementGroupFactory | None = None
        self.needs_population = self._base_scheduler.needs_population

    @property
    def metric(self) -> str | None:
        return self._base_scheduler.metric

    @property
    def base_trial_resources(self) -> PlacementGroupFactory | None:
        """What each trial begins with. None until there is one."""
        return self._base_trial_resources

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        accepted = self._base_scheduler.set_search_properties(metric, mode, **spec)
        self._mode = self._base_scheduler._mode or mode
        return accepted

    def prepare(self, metric: str | None, mode: str | None) -> None:
        self._base_scheduler.prepare(metric, mode)
        self._mode = self._base_scheduler._mode or mode

    def on_trial_add(self, tune_controller: TrialControl, trial: Trial) -> None:
        first = self._base_trial_resources or trial.placement_group_factory
        if trial.placement_group_factory != first:
            raise RuntimeError(
                "ResourceChangingScheduler needs all trials to begin with the same resources, but "
                f"the first had {first}, and {trial} has {trial.placement_group_factory}."
            )
        self._base_trial_resources = first
        self._base_scheduler.on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: TrialControl, trial: Trial, result: Result) -> str:
        decision = self._base_scheduler.on_trial_result(tune_controller, trial, result)
        if decision not in (self.CONTINUE, self.PAUSE):
            return decision
        resources = self.reallocate_trial_resources_if_needed(tune_controller, trial, result)
        return self.PAUSE if self.set_trial_resources(trial, resources) else decision

    def reallocate_trial_resources_if_needed(
        self, tune_controller: TrialControl, trial: Trial, result: Result
    ) -> PlacementGroupFactory | None:
        """What the allocation function gives the trial, or None if that is what it has."""
        wanted = self._allocate and self._allocate(tune_controller, trial, result, self)
        resources = as_factory(wanted) if wanted else None
        return None if resources == trial.placement_group_factory else resources

    def set_trial_resources(self, trial: Trial, new_resources: Any) -> bool:
        """Give the trial these resources from its next start on. False if there are none."""
        if new_resources:
            trial.placement_group_factory = as_factory(new_resources)
        return bool(new_resources)

    def on_trial_complete(
        self, tune_controller: TrialControl, trial: Trial, result: Result
    ) -> None:
        self._base_scheduler.on_trial_complete(tune_controller, trial, result)

    def on_trial_error(self, tune_controller: TrialControl, trial: Trial) -> None:
        self._base_scheduler.on_trial_error(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TrialControl, trial: Trial) -> None:
        self._base_scheduler.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: TrialControl) -> Trial | None:
        return self._base_scheduler.choose_trial_to_run(tune_controller)

    def on_stall(self, tune_controller: TrialControl) -> None:
        self._base_scheduler.on_stall(tune_controller)

    def resume(
        self, tune_controller: TrialControl, trials: Sequence[Trial], history: History
    ) -> None:
        # A restore gives each unfinished trial the resources that it began with.
        unfinished = (trial for trial in trials if not trial.is_finished())
        self._base_trial_resources = next((t.placement_group_factory for t in unfinished), None)
        self._base_scheduler.resume(tune_controller, trials, history)

    def debug_string(self) -> str:
        return f"(ResourceChangingScheduler) {self._base_scheduler.debug_string()}"
