"""Which node a task or an actor runs on."""

import pytest

import localray as ray
from localray.exceptions import ActorUnschedulableError, TaskUnschedulableError
from localray.util.scheduling_strategies import (
    DoesNotExist,
    Exists,
    In,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    NotIn,
)
from tests.cluster.support import (
    Resident,
    finish,
    get,
    held_at,
    make,
    on,
    start,
    wait_until_all_is_free,
    where,
)

ZONES = [{"labels": {"zone": "a", "fast": "yes"}}, {"labels": {"zone": "b"}}, {}]


def test_a_task_runs_where_most_of_its_input_is(cluster):
    nodes = start(cluster, {}, {})
    for near, far in (nodes, nodes[::-1]):
        inputs = [make.options(**on(node)).remote(0) for node in (far, near, near)]
        finish(*inputs)
        wait_until_all_is_free()
        assert get(where.remote(*inputs)) == near.node_id


def test_a_task_leaves_its_input_when_that_node_is_busy(cluster, gate):
    near, far = start(cluster, {}, {})
    value = make.options(**on(near)).remote(0)
    busy = held_at.options(**on(near)).remote(gate, value)
    gate.wait_for_arrivals()
    assert get(where.remote(value)) == far.node_id
    gate.open()
    assert get(busy) == near.node_id


def test_tasks_overflow_to_every_node(cluster, gate):
    nodes = start(cluster, {}, {}, {})
    refs = [held_at.remote(gate) for _ in nodes]
    gate.wait_for_arrivals(3)
    gate.open()
    assert set(get(refs)) == {node.node_id for node in nodes}


def test_spread_takes_the_nodes_in_turn(cluster):
    nodes = start(cluster, {"num_cpus": 8}, {"num_cpus": 8})
    ids = sorted(node.node_id for node in nodes * 2)
    spread = where.options(scheduling_strategy="SPREAD")
    assert sorted(get(spread.remote()) for _ in ids) == ids
    actors = [Resident.options(scheduling_strategy="SPREAD").remote() for _ in ids]
    assert sorted(get([actor.where.remote() for actor in actors])) == ids


@pytest.mark.parametrize("soft", [False, True])
def test_affinity_waits_for_a_busy_node(cluster, gate, soft):
    node, _ = start(cluster, {}, {})
    held_at.options(**on(node)).remote(gate)
    gate.wait_for_arrivals()
    ref = where.options(**on(node, soft)).remote()
    assert not ray.wait([ref], timeout=0.2)[0]
    gate.open()
    assert get(ref) == node.node_id


def test_only_soft_affinity_gives_up_a_dead_or_small_node(cluster):
    dead, other = start(cluster, {}, {})
    dead.kill()
    for node, words in ((dead, "dead"), (cluster.head_node, "cannot hold")):
        assert get(where.options(**on(node, soft=True)).remote()) == other.node_id
        with pytest.raises(TaskUnschedulableError, match=words):
            get(where.options(**on(node)).remote())
        with pytest.raises(ActorUnschedulableError, match=words):
            get(Resident.options(**on(node)).remote().where.remote())


def test_a_task_bound_to_a_node_fails_when_that_dies(cluster, gate):
    node, _ = start(cluster, {}, {})
    refs = [held_at.options(**on(node)).remote(gate) for _ in range(2)]
    gate.wait_for_arrivals()
    node.kill()
    for ref in refs:
        with pytest.raises(TaskUnschedulableError, match=node.node_id):
            get(ref)


def test_selectors_choose_nodes_by_their_labels(cluster):
    a, b, plain = start(cluster, *ZONES)
    for selector, node in [
        ({"zone": "b"}, b),
        ({"zone": "in(a, c)"}, a),
        ({"zone": "!in(a,b)"}, plain),
        ({"zone": "in(a,b)", "fast": "!yes"}, b),
        ({"ray.io/node-id": plain.node_id}, plain),
    ]:
        assert get(where.options(label_selector=selector).remote()) == node.node_id
    actor = Resident.options(label_selector={"zone": "b"}).remote()
    labels = get(actor.run.remote(lambda: ray.get_runtime_context().get_node_labels()))
    assert labels == {"zone": "b", "ray.io/node-id": b.node_id}


def test_label_strategies_obey_hard_rules_and_prefer_soft_ones(cluster):
    a, b, plain = start(cluster, *ZONES)
    for hard, soft, node in [
        ({"zone": In("b", "c")}, None, b),
        ({"zone": NotIn("a", "b")}, None, plain),
        ({"fast": Exists()}, None, a),
        ({"zone": DoesNotExist()}, None, plain),
        ({"zone": Exists()}, {"zone": In("b")}, b),
        ({"zone": In("a")}, {"zone": In("b")}, a),
    ]:
        wait_until_all_is_free()
        strategy = NodeLabelSchedulingStrategy(hard, soft=soft)
        assert get(where.options(scheduling_strategy=strategy).remote()) == node.node_id


def test_a_task_waits_for_a_node_with_its_label(cluster):
    start(cluster, {})
    ref = where.options(label_selector={"zone": "c"}).remote()
    assert not ray.wait([ref], timeout=0.1)[0]
    node = cluster.add_node(labels={"zone": "c"})
    assert get(ref) == node.node_id


def test_accelerator_type_chooses_among_gpu_nodes(cluster, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    by_label, by_resource = start(
        cluster,
        {"num_gpus": 1, "labels": {"ray.io/accelerator-type": "T4"}},
        {"num_gpus": 1, "resources": {"accelerator_type:H100": 1}},
    )
    for kind, node in (("H100", by_resource), ("T4", by_label)):
        assert get(where.options(num_gpus=1, accelerator_type=kind).remote()) == node.node_id


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: where.options(scheduling_strategy="PACK"), ValueError, "SPREAD"),
        (lambda: where.options(label_selector={"zone": "in(a"}), ValueError, "malformed"),
        (lambda: where.options(label_selector=["zone"]), TypeError, "dict"),
        (lambda: NodeAffinitySchedulingStrategy("nowhere", False), ValueError, "node_id"),
        (lambda: NodeLabelSchedulingStrategy({"zone": "a"}), ValueError, "In, NotIn"),
        (lambda: NodeLabelSchedulingStrategy({}), ValueError, "needs a rule"),
        (lambda: In(), ValueError, "at least one"),
    ],
)
def test_a_malformed_placement_is_refused(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()
