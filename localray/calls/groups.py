"""Placement groups: sets of resources that are reserved together, or not at all."""

from __future__ import annotations

import os
import pickle
from typing import Any

from localray.calls import group_waits
from localray.client import current, errors, portability
from localray.client.refs import Entry, ObjectRef, ref_to
from localray.core import labels, resources
from localray.core.ids import JOB_ID_SIZE, PlacementGroupID
from localray.core.labels import as_value_error, node_hex
from localray.core.text import check_name, check_text, suggestion
from localray.driver.access import connected
from localray.exceptions import RaySystemError
from localray.protocol import messages as m
from localray.protocol.specs import GroupSpec
from localray.protocol.values import Failure

Bundle = dict[str, float]

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


class PlacementGroup:
    """A handle to a placement group. It can be passed to tasks and actors."""

    def __init__(self, id: PlacementGroupID, bundle_cache: list[Bundle] | None = None) -> None:
        self.id = id
        self.bundle_cache = bundle_cache
        # The answer that its creation brings, and the nodes at that time. It serves one wait.
        self._first_answer: tuple[Entry, set[bytes]] | None = None

    @staticmethod
    def empty() -> PlacementGroup:
        return PlacementGroup(PlacementGroupID.nil(), [])

    @property
    def is_empty(self) -> bool:
        return self.id.is_nil()

    @property
    def bundle_specs(self) -> list[Bundle]:
        if self.bundle_cache is None:
            found = connected().control.ask(m.ListGroups(self.id.binary()))
            self.bundle_cache = _bundles(found[0].spec) if found else []
        return self.bundle_cache

    @property
    def bundle_count(self) -> int:
        return len(self.bundle_specs)

    def ready(self) -> ObjectRef[PlacementGroup]:
        """A ref that resolves, to this group, once it is reserved. No worker is involved."""
        client, first, self._first_answer = connected(), self._first_answer, None
        if first and first[1] is client.control.living:
            return ref_to(first[0])
        return ref_to(group_waits.of(client).new_entry(self.id.binary(), pickle.dumps(self)))

    def wait(self, timeout_seconds: float = 30) -> bool:
        """Whether the group is reserved within this time."""
        client = connected()
        entry = group_waits.of(client).any_entry(self.id.binary()) or self.ready()._entry
        self._first_answer = None
        if entry.value is None and not client.waiting.wait([entry], 1, max(0, timeout_seconds)):
            # A group that is ready counts, however short the timeout, unless control is slow.
            client.control.ask_briefly(m.Sync(), timeout=0.5)
        if entry.value is group_waits.REMOVED:
            raise ValueError(f"Placement group {self.id} does not exist. It was removed.")
        if isinstance(entry.value, Failure):
            raise errors.build(entry.value)
        return entry.value is not None

    def __reduce__(self) -> tuple[Any, ...]:
        self._first_answer = None  # Whoever gets the copy may remove the group.
        return _restore, (self.id.binary(), self.bundle_cache)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()})"


def _restore(id: bytes, bundles: list[Bundle] | None) -> PlacementGroup:
    return PlacementGroup(PlacementGroupID(id), bundles)


def placement_group(
    bundles: list[Bundle],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    _soft_target_node_id: str | None = None,
    bundle_label_selector: list[dict[str, str]] | None = None,
    topology_strategy: dict[str, str] | None = None,
) -> PlacementGroup:
    """Ask for a group, and return at once. It is reserved as soon as all its bundles fit.

    It lasts until it is removed or its job ends, or with `lifetime="detached"` only the former.
    One that a detached actor makes lasts as long as that actor's process. With
    `lifetime="creator"`, which Ray lacks, any group lasts as long as the process that made it.
    """
    validate_placement_group(
        bundles, strategy, lifetime, _soft_target_node_id, bundle_label_selector, topology_strategy
    )
    check_text("name", name or "")
    if lifetime == "creator":
        portability.note('placement_group(lifetime="creator")')
    strategy, domain = _read_topology(strategy, topology_strategy)
    rules, target = _rules(bundles, bundle_label_selector), _target(_soft_target_node_id, strategy)

    client = connected()
    id = os.urandom(PlacementGroupID.size() - JOB_ID_SIZE) + client.context.job_id
    amounts = [resources.to_fixed(bundle) for bundle in bundles]
    spec = GroupSpec(
        id,
        amounts,
        rules,
        strategy,
        name or "",
        lifetime == "detached",
        target,
        domain,
        lifetime == "creator",
    )
    group = _restore(id, _bundles(spec))
    if not name:  # Nothing can go wrong, so there is no need to wait.
        entry = group_waits.of(client).create(spec, pickle.dumps(group))
        group._first_answer = entry, client.control.living
        client.objects.mark_published()
    elif not client.control.ask(m.CreateGroup(spec)):
        raise RaySystemError(
            f"Failed to create a placement group because name {name!r} already exists. Choose "
            f"another, or use that group: get_placement_group({name!r})."
        )
    return group


def validate_placement_group(
    bundles: list[Bundle],
    strategy: str | None = None,
    lifetime: str | None = None,
    _soft_target_node_id: str | None = None,
    bundle_label_selector: list[dict[str, str]] | None = None,
    topology_strategy: dict[str, str] | None = None,
) -> None:
    """Raise what `placement_group` would raise for these arguments. It needs no runtime."""
    _check_bundles(bundles)
    strategy, _ = _read_topology(strategy, topology_strategy)
    if strategy not in _STRATEGIES:
        hint = suggestion(str(strategy).upper(), _STRATEGIES)
        raise ValueError(f"Invalid placement group strategy {strategy}. {hint}")
    if lifetime not in (None, "detached", "creator"):
        raise ValueError(
            f"A placement group's lifetime must be None, 'detached' or 'creator', not {lifetime!r}."
        )
    _rules(bundles, bundle_label_selector)
    _target(_soft_target_node_id, strategy)


def _target(node_id: str | None, strategy: str) -> bytes:
    if node_id is None:
        return b""
    if strategy != "STRICT_PACK":
        raise ValueError(f"_soft_target_node_id needs STRICT_PACK, but got {strategy}.")
    return bytes.fromhex(node_hex("_soft_target_node_id", node_id))


def _rules(bundles: list[Bundle], given: list[dict[str, str]] | None) -> list[labels.Rules]:
    selectors = [{}] * len(bundles) if given is None else given
    if not isinstance(selectors, list) or len(selectors) != len(bundles):
        raise ValueError("bundle_label_selector must be a list with one selector for each bundle.")
    with as_value_error():
        return [labels.parse_selector("bundle_label_selector", selector) for selector in selectors]


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """End all that runs in the group and free its resources. Doing it twice does no harm."""
    connected().objects.tell(m.RemoveGroup(_id_of(placement_group)))
    placement_group._first_answer = None


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """Find a named group in this namespace."""
    check_name("placement_group_name", placement_group_name)
    spec = connected().control.ask(m.FindGroup(placement_group_name))
    if spec is None:
        raise ValueError(
            f"Failed to look up placement group with name: {placement_group_name}. It was never "
            "created in this namespace, or it has been removed."
        )
    return _restore(spec.id, _bundles(spec))


def get_current_placement_group() -> PlacementGroup | None:
    """The group that this task or actor runs in."""
    id = current.client.context.needs.placement.group if current.client else None
    return PlacementGroup(PlacementGroupID(id)) if id else None


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """The state of one group, or of all by their ids."""
    only = b"" if placement_group is None else _id_of(placement_group)
    rows = {s.spec.id.hex(): describe(s) for s in connected().control.ask(m.ListGroups(only))}
    return rows.get(only.hex(), {}) if only else rows


def describe(status: m.GroupStatus) -> dict[str, Any]:
    spec, latency_ms = status.spec, status.latency * 1000
    return {
        "placement_group_id": spec.id.hex(),
        "name": spec.name,
        "bundles": dict(enumerate(_bundles(spec))),
        "bundles_to_node_id": {index: node.hex() for index, node in enumerate(status.nodes)},
        "strategy": spec.strategy,
        "state": status.state,
        "stats": {
            "end_to_end_creation_latency_ms": latency_ms,
            "scheduling_latency_ms": latency_ms,
            "scheduling_attempt": status.attempts,
            "highest_retry_delay_ms": 0.0,  # A waiting group is tried again on events, not timers.
            "scheduling_state": status.scheduling_state,
        },
    }


def _bundles(spec: GroupSpec) -> list[Bundle]:
    return [resources.to_floats(bundle) for bundle in spec.bundles]


def _id_of(group: object) -> bytes:
    if not isinstance(group, PlacementGroup):
        raise TypeError(f"Expected what placement_group() returns, but got {group!r}.")
    return group.id.binary()


def _read_topology(strategy: str | None, topology: object) -> tuple[str, str]:
    """The strategy among nodes, and the label whose value all those nodes must share."""
    if topology is None:
        return strategy or "PACK", ""
    if strategy is not None:
        raise ValueError(
            "Give strategy or topology_strategy, not both. In the latter, the strategy among "
            f"nodes has the key {labels.NODE_ID!r}."
        )
    if isinstance(topology, dict):
        match [item for item in topology.items() if item[0] != labels.NODE_ID]:
            case []:
                return topology.get(labels.NODE_ID, "PACK"), ""
            case [(str(domain), "STRICT_PACK")] if domain:
                check_text("A key of topology_strategy", domain)
                return topology.get(labels.NODE_ID, "PACK"), domain
    raise ValueError(
        "topology_strategy must be a dict such as {'rack': 'STRICT_PACK'}, with at most one label "
        f"beside {labels.NODE_ID!r}, and only STRICT_PACK for it. Got {topology!r}."
    )


def _check_bundles(bundles: object) -> None:
    if not (isinstance(bundles, list) and bundles and all(isinstance(b, dict) for b in bundles)):
        raise ValueError(
            "Bundles must be a non-empty list of resource dictionaries, such as "
            f"[{{'CPU': 1}}, {{'GPU': 1}}], but got {bundles!r}."
        )
    for index, bundle in enumerate(bundles):
        for name, amount in bundle.items():
            try:
                check_name(f"A key of bundles[{index}]", name)
                check = resources.check_gpus if name == resources.GPU else resources.check_amount
                check(f"bundles[{index}][{name!r}]", amount)
            except TypeError as error:
                raise ValueError(error) from None
        if not any(bundle.values()):
            raise ValueError(
                "Bundles cannot be an empty dictionary or resources with only 0 values, but "
                f"bundles[{index}] is {bundle}."
            )
