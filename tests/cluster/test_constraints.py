"""Fallback selectors, affinities to full nodes, topologies, and how the default fills nodes."""

import pytest

import localray as ray
from localray.exceptions import ActorUnschedulableError, TaskUnschedulableError
from localray.util import placement_group, placement_group_table, remove_placement_group
from localray.util.scheduling_strategies import (
    In,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
)
from tests.cluster.support import Resident, get, inside, on, start, where
from tests.support import wait_until

NOBODY = "ab" * 28


def zones(first, *others):
    fallbacks = [{"label_selector": {"zone": zone}} for zone in others]
    return {"label_selector": {"zone": first}, "fallback_strategy": fallbacks}


def in_zone(zone, **more):
    return {"labels": {"zone": zone}, **more}


def wait_for_free_cpus(count):
    wait_until(lambda: ray.available_resources().get("CPU", 0) == count, f"{count} CPUs are free")


def test_work_takes_the_first_selector_that_has_room(cluster):
    a, b = start(cluster, in_zone("a"), in_zone("b", resources={"card": 1}))
    for options, node in [
        (zones("b", "a"), b),
        (zones("nowhere", "neither", "b", "a"), b),
        (zones("a", "b") | {"resources": {"card": 1}}, b),
        (zones("nowhere", "a", "b") | {"scheduling_strategy": "SPREAD"}, a),
    ]:
        wait_for_free_cpus(2)
        assert get(where.options(**options).remote()) == node.node_id

    wait_for_free_cpus(2)
    resident = Resident.options(**zones("nowhere", "b", "a")).remote()
    assert get(resident.where.remote()) == b.node_id
    assert get(where.options(**zones("b", "a")).remote()) == a.node_id

    waiting = where.options(**zones("nowhere", "c")).remote()
    assert not ray.wait([waiting], timeout=0.1)[0]
    c = cluster.add_node(**in_zone("c"))
    assert get(waiting) == c.node_id


def test_work_for_a_full_node_waits_spills_or_fails(cluster):
    full, free = start(cluster, {}, {})
    resident = Resident.options(**on(full)).remote()
    get(resident.where.remote())
    spills = NodeAffinitySchedulingStrategy(full.node_id, True, _spill_on_unavailable=True)
    fails = NodeAffinitySchedulingStrategy(full.node_id, False, _fail_on_unavailable=True)

    assert get(where.options(scheduling_strategy=spills).remote()) == free.node_id
    with pytest.raises(TaskUnschedulableError, match="which is full"):
        get(where.options(scheduling_strategy=fails).remote())
    with pytest.raises(ActorUnschedulableError, match="which is full"):
        get(Resident.options(scheduling_strategy=fails).remote().where.remote())
    with pytest.raises(TaskUnschedulableError, match="no such node is alive"):
        get(where.options(label_selector={"ray.io/node-id": NOBODY}).remote())

    waiting = where.options(**on(full, soft=True)).remote()
    assert not ray.wait([waiting], timeout=0.1)[0]
    ray.kill(resident)
    assert get(waiting) == full.node_id


def test_the_default_fills_each_node_to_half_first(cluster):
    nodes = [cluster.add_node(num_cpus=4) for _ in range(2)]
    cluster.connect()
    residents, places = [], []
    for taken in range(4):
        wait_for_free_cpus(8 - taken)
        residents.append(Resident.remote())
        places.append(get(residents[-1].where.remote()))

    assert cluster.connected
    assert [places.count(node.node_id) for node in nodes] == [2, 2]


def test_a_group_follows_its_target_and_its_topology(cluster):
    def place(count, *arguments, **options):
        wait_for_free_cpus(3)
        group = placement_group([{"CPU": 1}] * count, *arguments, **options)
        get(group.ready())
        nodes = set(placement_group_table(group)["bundles_to_node_id"].values())
        remove_placement_group(group)
        return nodes

    alone, *pair = start(cluster, in_zone("a"), in_zone("b"), in_zone("b"))
    apart_in_one_zone = {"zone": "STRICT_PACK", "ray.io/node-id": "STRICT_SPREAD"}

    assert place(2, topology_strategy=apart_in_one_zone) == {node.node_id for node in pair}
    assert place(1, "STRICT_PACK", _soft_target_node_id=NOBODY)
    for node in (*pair, alone):
        assert place(1, "STRICT_PACK", _soft_target_node_id=node.node_id) == {node.node_id}

    assert alone.node_labels["zone"] == "a"
    too_wide = placement_group([{"CPU": 1}] * 3, topology_strategy={"zone": "STRICT_PACK"})
    assert not too_wide.wait(0.2)
    cluster.add_node(**in_zone("b"))
    get(too_wide.ready())


def test_malformed_constraints_are_refused(runtime):
    def group(**options):
        return placement_group([{"CPU": 1}], **options)

    for refused in [
        lambda: where.options(fallback_strategy=[{}]),
        lambda: where.options(fallback_strategy=["zone"]),
        lambda: where.options(fallback_strategy=[{"num_cpus": 1}]),
        lambda: where.options(fallback_strategy=[{"label_selector": "a"}]),
        lambda: where.options(label_selector={"zone": None}).remote(),
        lambda: NodeAffinitySchedulingStrategy(NOBODY, True, _fail_on_unavailable=True),
        lambda: NodeLabelSchedulingStrategy({1: In("a")}),
        lambda: In(1),
        lambda: group(bundle_label_selector=["a"]),
        lambda: group(_soft_target_node_id=NOBODY),
        lambda: group(strategy="STRICT_PACK", _soft_target_node_id="x"),
        lambda: group(strategy="PACK", topology_strategy={"zone": "STRICT_PACK"}),
        lambda: group(topology_strategy={"zone": "SPREAD"}),
        lambda: group(topology_strategy={"zone": "STRICT_PACK", "rack": "STRICT_PACK"}),
    ]:
        with pytest.raises(ValueError):
            refused()
    with pytest.raises(TypeError):
        where.options(fallback_strategy={"label_selector": {}})


def test_a_strategy_with_the_default_group_follows_the_parent(runtime):
    current = ray.remote(num_cpus=0)(lambda: ray.util.get_current_placement_group())
    child = current.options(**inside("default", captures=True))
    parent = ray.remote(lambda: get(child.remote()))
    group = placement_group([{"CPU": 1}])

    assert get(child.remote()) is None
    assert get(parent.options(**inside(group, captures=True)).remote()) == group
    remove_placement_group(group)
