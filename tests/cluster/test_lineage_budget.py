"""max_lineage_bytes counts whatever lineage alone keeps alive, and nothing else."""

import os

import pytest

import localray as ray
from localray.exceptions import ObjectReconstructionFailedError
from localray.testing import lose_object
from tests.cluster.support import LARGE, Resident, finish, get, start
from tests.cluster.test_lineage import stored_objects
from tests.support import wait_until

BUDGET = 4 * LARGE


@ray.remote
def step(state, extra=None):
    return bytes([state[0] + 1]) * LARGE


def capturing(extra):
    return ray.remote(lambda state: extra and bytes([state[0] + 1]) * LARGE)


def batch():
    return os.urandom(LARGE)


put_elsewhere = ray.remote(lambda: ray.put(batch()))

WAYS = {
    "by value": lambda state: step.remote(state, batch()),
    "by ref": lambda state: step.remote(state, ray.put(batch())),
    "in a list": lambda state: step.remote(state, [ray.put(batch())]),
    "in an object": lambda state: step.remote(state, ray.put([ray.put(batch())])),
    "never read here": lambda state: step.remote(state, [get(put_elsewhere.remote())]),
    "the last state, in a list": lambda state: step.remote(state, [state]),
    "in a closure": lambda state: capturing(batch()).remote(state),
}


def test_a_loop_keeps_no_more_than_the_budget_however_it_passes_its_data(cluster):
    start(cluster, {}, max_lineage_bytes=BUDGET)
    for way, advance in WAYS.items():
        state = ray.put(bytes(LARGE))
        for _ in range(15):
            finish(state := advance(state))
        wait_until(lambda: stored_objects(cluster) <= 6, f"what was passed {way} is freed")
        assert get(state)[0] == 15


def test_an_argument_counts_only_once_the_program_has_dropped_it(cluster):
    start(cluster, {}, max_lineage_bytes=BUDGET)
    finish(bystander := step.remote([7]))
    huge = ray.put(bytes(2 * BUDGET))
    finish(*(results := [step.remote(huge), step.remote([0], [huge]), step.remote(huge)]))
    for result in results[:2]:
        lose_object(result)
        assert get(result)[0] == 1

    stored = stored_objects(cluster)
    del huge
    wait_until(lambda: stored_objects(cluster) < stored, "it is freed")
    lose_object(results[2])
    with pytest.raises(ObjectReconstructionFailedError, match="max_lineage_bytes"):
        get(results[2])
    lose_object(bystander)
    assert get(bystander)[0] == 8


def test_dropped_arguments_count_once_and_serve_a_rebuild(cluster):
    start(cluster, {}, max_lineage_bytes=BUDGET)
    actor, shared = (
        Resident.options(num_cpus=0).remote(),
        ray.put([ray.put(bytes([5]) * 2 * LARGE)]),
    )

    @ray.remote
    def use(refs, actors):
        return ray.get(actors[0].run.remote(bytes, refs[0]))[:LARGE]

    finish(*(results := [use.remote(shared, [actor]) for _ in range(5)]))
    del shared, actor
    for result in results:
        lose_object(result)
        assert get(result)[0] == 5


def test_workers_let_go_of_what_old_closures_have_captured(cluster):
    start(cluster, {"num_cpus": 1})
    for _ in range(80):
        ref = get(put_elsewhere.remote())
        get(ray.remote(lambda ref=ref: None).remote())
    del ref
    wait_until(lambda: stored_objects(cluster) <= 33, "most are freed")
