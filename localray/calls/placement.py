"""What a call's options ask of the scheduler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from localray.calls.groups import PlacementGroup
from localray.client.context import Scope
from localray.core import labels, resources
from localray.core.resources import CPU, GPU, MEMORY, Amounts
from localray.core.strategies import (
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from localray.protocol.specs import ANYWHERE, Needs, Placement
from localray.shipping import env_fields, runtime_env

_STRATEGIES = (
    PlacementGroupSchedulingStrategy,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
)
_ACCELERATOR_SHARE = 0.001  # As in Ray, a type of accelerator is a resource that hardly runs out.


def check_strategy(name: str, value: object) -> None:
    if not isinstance(value, _STRATEGIES) and value not in ("DEFAULT", "SPREAD"):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(
            f"{name} must be 'DEFAULT', 'SPREAD' or a strategy from "
            f"localray.util.scheduling_strategies, but got {value!r}."
        )


def check_group(name: str, value: object) -> None:
    if not isinstance(value, PlacementGroup) and value != "default":
        raise TypeError(f"{name} must be what placement_group() returns, but got {value!r}.")


def needs(name: str, options: Mapping[str, Any], scope: Scope, default_cpus: float) -> Needs:
    cpus = options.get("num_cpus")
    amounts = {
        **(options.get("resources") or {}),
        CPU: default_cpus if cpus is None else cpus,
        GPU: options.get("num_gpus") or 0,
    }
    if options.get("memory"):
        amounts[MEMORY] = int(options["memory"])  # Whole bytes.
    if accelerator := options.get("accelerator_type"):
        amounts[f"accelerator_type:{accelerator}"] = _ACCELERATOR_SHARE
    fixed = resources.to_fixed(amounts)

    placement = _placement(name, options, scope, fixed)
    if selector := options.get("label_selector"):
        selectors = (
            labels.parse_selector("label_selector", selector),
            *labels.parse_fallbacks("fallback_strategy", options.get("fallback_strategy") or []),
        )
        first, *rest = ((*placement.labels, *rules) for rules in selectors)
        placement = msgspec.structs.replace(placement, labels=first, fallbacks=tuple(rest))
    if overdraws := options.get("_overdraws_cpus"):
        placement = msgspec.structs.replace(placement, overdraws=overdraws)
    return Needs(fixed, _environment(name, options, scope), placement)


def _environment(name: str, options: Mapping[str, Any], scope: Scope) -> str:
    if not (given := options.get("runtime_env")):
        return scope.env
    env = runtime_env.inherit(scope.env, given)
    for source in runtime_env.sources(env):
        if not env_fields.is_uri(source):
            raise ValueError(
                f"{source} is not a valid URI, in the runtime_env of {name}. Local files are "
                "shipped only at the job level: give them to init(runtime_env=...)."
            )
    return env


def _placement(name: str, options: Mapping[str, Any], scope: Scope, amounts: Amounts) -> Placement:
    strategy, group = options.get("scheduling_strategy"), options.get("placement_group", "default")
    if isinstance(group, PlacementGroup):  # The older spelling.
        if strategy is not None:
            raise ValueError(
                "Give the placement group in scheduling_strategy or in placement_group, not both."
            )
        index = options.get("placement_group_bundle_index")
        captures = options.get("placement_group_capture_child_tasks")
        strategy = PlacementGroupSchedulingStrategy(group, -1 if index is None else index, captures)

    if strategy is None and group == "default" and scope.captured_by:
        return Placement(group=scope.captured_by, captures=True)
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        return _in_group(name, strategy, scope, amounts)
    if isinstance(strategy, NodeAffinitySchedulingStrategy):
        node = bytes.fromhex(strategy.node_id)
        if strategy._spill_on_unavailable:
            return Placement(node=node)
        if strategy.soft:
            return Placement(node=node, insistence="soft")
        fails_if_full = bool(strategy._fail_on_unavailable)
        return Placement(node=node, insistence="hard", fails_if_full=fails_if_full)
    if isinstance(strategy, NodeLabelSchedulingStrategy):
        return Placement(labels=strategy._hard, preferred_labels=strategy._soft)
    return Placement(spread=True) if strategy == "SPREAD" else ANYWHERE


def _in_group(
    name: str, strategy: PlacementGroupSchedulingStrategy, scope: Scope, amounts: Amounts
) -> Placement:
    group, index = strategy.placement_group, strategy.placement_group_bundle_index
    if group is None:
        return ANYWHERE
    if group == "default":  # As if no strategy were given.
        return Placement(group=scope.captured_by, captures=True) if scope.captured_by else ANYWHERE
    check_group("The strategy's placement_group", group)
    if group.is_empty:
        return ANYWHERE
    bundles = group.bundle_specs
    if not bundles:
        raise ValueError(f"{group} does not exist in this cluster.")
    if not isinstance(index, int) or not -1 <= index < len(bundles):
        raise ValueError(
            f"placement group bundle index {index!r} is invalid. Valid placement group indexes: "
            f"0-{len(bundles) - 1}, or -1 for any."
        )
    wanted = resources.to_floats(amounts)
    choices = bundles if index < 0 else [bundles[index]]
    if not any(all(b.get(key, 0) >= amount for key, amount in wanted.items()) for b in choices):
        raise ValueError(
            f"Cannot schedule {name} with the placement group because the resource request "
            f"{wanted} cannot fit into any bundles for the placement group, {choices}. Ask for "
            "less, or make a larger bundle."
        )
    captures = strategy.placement_group_capture_child_tasks
    is_capturing = bool(scope.captured_by if captures is None else captures)
    return Placement(group=group.id.binary(), bundle=index, captures=is_capturing)
