"""Placement groups."""

import time

import pytest

import localray as ray
from localray import exceptions
from localray.util import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from tests.cluster.support import (
    Resident,
    get,
    held_at,
    inside,
    start,
    wait_until_all_is_free,
    where,
)
from tests.support import PATIENCE, run_driver, wait_for_exit, wait_until

CPU = {"CPU": 1}


def reserved(bundles, *args, **options):
    group = placement_group(bundles, *args, **options)
    assert group.wait(PATIENCE)
    return group


def state(group):
    return placement_group_table(group)["state"]


def nodes_of(group):
    return list(placement_group_table(group)["bundles_to_node_id"].values())


@pytest.mark.parametrize(
    ("strategy", "bundles", "nodes"),
    [
        ("PACK", 2, 1),
        ("PACK", 3, 2),
        ("STRICT_PACK", 2, 1),
        ("SPREAD", 3, 3),
        ("SPREAD", 5, 3),
        ("STRICT_SPREAD", 3, 3),
    ],
)
def test_a_strategy_decides_how_many_nodes_are_used(cluster, strategy, bundles, nodes):
    start(cluster, *[{"num_cpus": 2}] * 3)
    group = reserved([CPU] * bundles, strategy)
    assert len(set(nodes_of(group))) == nodes
    ran_on = get([where.options(**inside(group, index)).remote() for index in range(bundles)])
    assert ran_on == nodes_of(group)


@pytest.mark.parametrize("strategy", ["STRICT_PACK", "STRICT_SPREAD"])
def test_a_strict_group_holds_nothing_until_a_node_makes_it_fit(cluster, strategy):
    start(cluster, {"num_cpus": 2}, {"num_cpus": 2})
    group = placement_group([CPU] * 3, strategy)
    ref = where.options(**inside(group)).remote()
    assert not group.wait(0)
    assert placement_group_table(group)["stats"]["scheduling_state"] == "INFEASIBLE"
    assert ray.available_resources()["CPU"] == 4
    cluster.add_node(num_cpus=3)
    assert get(group.ready()) == group
    assert get(ref) in nodes_of(group)


def test_bundles_find_the_only_arrangement_that_suits_their_labels(cluster):
    a, b = start(cluster, {"labels": {"zone": "a"}}, {"labels": {"zone": "b"}})
    selectors = [{"zone": "in(a,b)"}, {"zone": "a"}]
    group = reserved([CPU] * 2, "STRICT_SPREAD", bundle_label_selector=selectors)
    assert nodes_of(group) == [b.node_id, a.node_id]


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD"])
def test_a_group_is_placed_though_the_obvious_first_choice_is_wrong(cluster, strategy):
    large, small = start(cluster, {"num_cpus": 4}, {"num_cpus": 3})
    group = reserved([{"CPU": 3}, {"CPU": 2}, {"CPU": 2}], strategy)
    assert nodes_of(group) == [small.node_id, large.node_id, large.node_id]


def test_groups_that_compete_are_reserved_whole_and_in_order(runtime):
    groups = [placement_group([CPU, CPU]) for _ in range(3)]
    for turn, group in enumerate(groups):
        assert group.wait(PATIENCE)
        expected = ["REMOVED"] * turn + ["CREATED"] + ["PENDING"] * (2 - turn)
        assert list(map(state, groups)) == expected
        remove_placement_group(group)
    wait_until_all_is_free()


def test_a_group_waits_for_running_tasks_and_then_keeps_others_out(runtime, gate):
    held_at.remote(gate)
    gate.wait_for_arrivals()
    group = placement_group([{"CPU": 2}])
    assert placement_group_table(group)["stats"]["scheduling_state"] == "NO_RESOURCES"
    gate.open()
    assert group.wait(PATIENCE)
    outsider = where.remote()
    assert not ray.wait([outsider], timeout=0.1)[0]
    remove_placement_group(group)
    assert get(outsider) == runtime["node_id"]


def test_the_table_describes_a_group(runtime):
    group = reserved([CPU, {"CPU": 0.5, "GPU": 0}], "SPREAD", name="pair")
    row = placement_group_table(group)
    assert placement_group_table() == {group.id.hex(): row}
    stats = row.pop("stats")
    assert row == {
        "placement_group_id": group.id.hex(),
        "name": "pair",
        "bundles": {0: CPU, 1: {"CPU": 0.5}},
        "bundles_to_node_id": dict.fromkeys((0, 1), runtime["node_id"]),
        "strategy": "SPREAD",
        "state": "CREATED",
    }
    assert (stats["scheduling_state"], stats["scheduling_attempt"]) == ("FINISHED", 1)
    assert stats["end_to_end_creation_latency_ms"] >= stats["scheduling_latency_ms"] > 0
    assert (group.bundle_count, group.bundle_specs) == (2, [CPU, {"CPU": 0.5}])
    assert not group.is_empty


def test_a_name_is_taken_until_its_group_is_removed(runtime):
    group = placement_group([CPU], name="only")
    assert get(ray.remote(lambda: get_placement_group("only")).remote()) == group
    with pytest.raises(exceptions.RaySystemError, match="'only' already exists"):
        placement_group([CPU], name="only")
    remove_placement_group(group)
    with pytest.raises(ValueError, match="only"):
        get_placement_group("only")
    assert placement_group([CPU], name="only") == get_placement_group("only")


def test_only_a_detached_group_outlives_its_job(cluster, tmp_path):
    cluster.add_node(num_cpus=2)
    source = f"""
        import localray as ray
        ray.init({cluster.address!r}, namespace="team")
        ray.util.placement_group([{{"CPU": 1}}], name="brief")
        ray.util.placement_group([{{"CPU": 1}}], name="lasting", lifetime="detached")
    """
    run_driver(tmp_path, source)
    cluster.connect(namespace="other")
    with pytest.raises(ValueError, match="namespace"):
        get_placement_group("lasting")
    ray.shutdown()
    cluster.connect(namespace="team")
    states = {row["name"]: row["state"] for row in placement_group_table().values()}
    assert states == {"brief": "REMOVED", "lasting": "CREATED"}
    lasting = get_placement_group("lasting")
    assert [get(where.options(**inside(lasting)).remote())] == nodes_of(lasting)


def test_a_group_made_by_a_detached_actor_lasts_as_long_as_that(cluster):
    cluster.add_node(num_cpus=2)
    cluster.connect(namespace="team")
    keeper = Resident.options(name="keeper", lifetime="detached").remote()
    group = get(keeper.run.remote(lambda: placement_group([CPU])))
    ray.shutdown()
    cluster.connect(namespace="team")
    assert state(group) == "CREATED"
    ray.kill(ray.get_actor("keeper"))
    wait_until(lambda: state(group) == "REMOVED", "the group is removed")


@pytest.mark.parametrize("captures", [True, False])
@pytest.mark.parametrize("spelling", ["strategy", "older"])
def test_children_join_the_group_only_if_it_captures_them(runtime, captures, spelling):
    group = reserved([CPU])
    current = ray.remote(lambda: get_current_placement_group())

    @ray.remote
    def parent():
        context = ray.get_runtime_context()
        grandchild = ray.remote(lambda: ray.get(current.remote())).remote()
        escapee = current.options(scheduling_strategy="DEFAULT").remote()
        flag = context.should_capture_child_tasks_in_placement_group
        return context.get_placement_group_id(), flag, *ray.get([grandchild, escapee])

    older = {
        "placement_group": group,
        "placement_group_bundle_index": 0,
        "placement_group_capture_child_tasks": captures,
    }
    options = older if spelling == "older" else inside(group, 0, captures)
    expected = (group.id.hex(), captures, group if captures else None, None)
    assert get(parent.options(**options).remote()) == expected
    assert get_current_placement_group() is None


def test_a_captured_child_that_fits_no_bundle_fails(runtime):
    group = reserved([CPU])
    parent = ray.remote(lambda: ray.get(where.options(num_cpus=2).remote()))
    with pytest.raises(exceptions.RayTaskError, match="none of its bundles"):
        get(parent.options(**inside(group, captures=True)).remote())


def test_ready_needs_no_room_in_a_full_group(runtime):
    group = reserved([{"CPU": 2}])
    actor = Resident.options(num_cpus=2, **inside(group)).remote()
    get(actor.where.remote())
    assert get(group.ready()) == get(actor.run.remote(lambda: ray.get(group.ready()))) == group


def test_removal_ends_all_that_runs_or_waits_in_a_group(runtime, gate):
    group = reserved([CPU, CPU])
    actor = Resident.options(max_restarts=-1, **inside(group, 0)).remote()
    call = actor.run.remote(gate.pass_through)
    running = held_at.options(**inside(group, 1)).remote(gate)
    workers = gate.wait_for_arrivals(2)
    queued = where.options(**inside(group)).remote()
    unborn = Resident.options(**inside(group)).remote()
    remove_placement_group(group)
    remove_placement_group(group)
    for ref, error in [
        (call, exceptions.ActorDiedError),
        (running, exceptions.TaskPlacementGroupRemoved),
        (queued, exceptions.TaskPlacementGroupRemoved),
        (unborn.where.remote(), exceptions.ActorPlacementGroupRemoved),
        (group.ready(), exceptions.TaskPlacementGroupRemoved),
    ]:
        with pytest.raises(error, match="placement group"):
            get(ref)
    for pid in workers:
        wait_for_exit(pid)
    wait_until_all_is_free()


@pytest.mark.parametrize("retries", [0, 3])
def test_no_task_starts_in_a_group_after_its_removal(runtime, retries):
    for _ in range(10):
        group = reserved([CPU])
        task = where.options(max_retries=retries, **inside(group))
        get(task.remote())
        remove_placement_group(group)
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            get(task.remote())


def test_a_group_that_a_task_removed_is_not_ready(runtime):
    group = placement_group([CPU])
    get(ray.remote(lambda: remove_placement_group(group)).remote())
    with pytest.raises(ValueError, match="removed"):
        group.wait(PATIENCE)


def test_only_the_lost_bundles_of_a_group_are_placed_again(cluster):
    nodes = {node.node_id: node for node in start(cluster, {}, {})}
    group = reserved([CPU, CPU], "STRICT_SPREAD")
    options = {"max_restarts": 1, "max_task_retries": -1}
    actors = [Resident.options(**options, **inside(group, index)).remote() for index in (0, 1)]
    kept, lost = get([actor.where.remote() for actor in actors])
    nodes[lost].kill()
    assert (state(group), nodes_of(group)) == ("RESCHEDULING", [kept, ""])
    assert not group.wait(0)
    assert get(actors[0].where.remote()) == kept
    new = cluster.add_node()
    assert get([actor.where.remote() for actor in actors]) == [kept, new.node_id]
    assert state(group) == "CREATED"


def test_removing_groups_as_a_node_dies_leaks_nothing(cluster):
    doomed, _ = start(cluster, {}, {})
    groups = [placement_group([CPU, CPU]) for _ in range(3)]
    ready, task = groups[2].ready(), where.options(**inside(groups[2])).remote()
    doomed.freeze()
    remove_placement_group(groups[0])
    doomed.kill()
    for group in groups[1:]:
        remove_placement_group(group)
    for ref in (ready, task):
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            get(ref)
    wait_until_all_is_free()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"bundles": []}, "non-empty list"),
        ({"bundles": CPU}, "non-empty list"),
        ({"bundles": [CPU, {}]}, r"bundles\[1\]"),
        ({"bundles": [{"CPU": 0}]}, "only 0 values"),
        ({"bundles": [{"CPU": -1}]}, "CPU"),
        ({"bundles": [{"CPU": "1"}]}, "CPU"),
        ({"bundles": [{"CPU": float("nan")}]}, "CPU"),
        ({"bundles": [{"CPU": 1e-9}]}, "CPU"),
        ({"bundles": [{"GPU": 1.5}]}, "GPU"),
        ({"bundles": [{1: 1}]}, "key"),
        ({"strategy": "strict_pack"}, "STRICT_PACK"),
        ({"lifetime": "forever"}, "detached"),
        ({"bundle_label_selector": [{}, {}]}, "each bundle"),
    ],
)
def test_a_malformed_group_is_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        placement_group(**{"bundles": [CPU], **arguments})


def test_a_call_that_does_not_suit_its_group_is_refused(runtime):
    group = placement_group([CPU, {"CPU": 2}])
    for options, words in [
        ({"num_cpus": 3, **inside(group)}, "cannot fit"),
        ({"num_cpus": 2, **inside(group, 0)}, "cannot fit"),
        ({"num_gpus": 1, **inside(group)}, "cannot fit"),
        (inside(group, 2), "index 2"),
        (inside(group, -2), "index -2"),
        ({"placement_group": group, **inside(group)}, "not both"),
    ]:
        for target in (where, Resident):
            with pytest.raises(ValueError, match=words):
                target.options(**options).remote()
    with pytest.raises(TypeError, match="placement_group"):
        remove_placement_group(group.id)


def test_a_wide_group_is_not_starved_by_a_stream_of_tasks(runtime):
    tasks = [ray.remote(time.sleep).remote(0.01 + 0.003 * (n % 3)) for n in range(3000)]
    ray.wait(tasks, num_returns=4)

    assert ray.util.placement_group([{"CPU": 2}]).wait(PATIENCE)

    _, unfinished = ray.wait(tasks, num_returns=len(tasks), timeout=0)
    assert len(unfinished) > len(tasks) // 2


def test_an_actors_task_runs_though_its_child_actor_has_taken_the_cpu_that_it_lent(runtime):
    @ray.remote(num_cpus=1)
    class Member:
        def run(self, function):
            return function()

    def delegate():
        child = Member.remote()
        first = ray.get(child.run.remote(lambda: 1))
        return first + ray.get(ray.remote(lambda: 2).remote())

    options = {"placement_group": reserved([CPU]), "placement_group_capture_child_tasks": True}
    parent = Member.options(**options).remote()

    assert get(parent.run.remote(delegate)) == 3
