"""Finding GPUs and handing them out. All are fake."""

import os
from collections import Counter

import pytest

import localray as ray
from localray.core import gpus
from localray.util import placement_group, remove_placement_group
from tests.cluster.support import (
    Resident,
    get,
    here,
    inside,
    start,
    visible,
    wait_until_all_is_free,
)
from tests.support import is_running

VISIBLE = "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv(VISIBLE, raising=False)


def devices(**options):
    return get(ray.remote(lambda: (visible(), ray.get_gpu_ids())).options(**options).remote())


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", []),
        ("junk", []),
        ("-1", []),
        ("3,5", ["3", "5"]),
        ("3,junk,5", ["3"]),
        ("GPU-ab12, GPU-cd34", ["GPU-ab12", "GPU-cd34"]),
        ("MIG-a,MIG-b,MIG-c", ["MIG-a", "MIG-b", "MIG-c"]),
    ],
)
def test_a_node_has_only_the_devices_that_the_variable_allows(value, expected):
    assert gpus.choose(None, 2, {VISIBLE: value}) == expected


@pytest.mark.parametrize("value", ["3,5", "GPU-ab12,MIG-cd34"])
def test_named_devices_are_handed_out_as_they_are(monkeypatch, value):
    monkeypatch.setenv(VISIBLE, value)
    with pytest.raises(ValueError, match="allows only 2"):
        ray.init("local", num_cpus=1, num_gpus=3)
    ray.init("local", num_cpus=1, num_gpus=2)
    assert devices(num_gpus=2) == (value, value.split(","))
    assert devices() == (value, [])


def test_on_rocm_each_actor_gets_its_own_device_of_those_that_hip_allows(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,6")
    ray.init("local", num_cpus=2, num_gpus=2)
    actors = [Resident.options(num_gpus=1).remote() for _ in range(2)]
    seen = get([actor.run.remote(lambda: os.environ["HIP_VISIBLE_DEVICES"]) for actor in actors])
    assert sorted(seen) == ["4", "6"]


def test_a_node_takes_its_devices_from_its_own_variables(cluster):
    start(cluster, {"num_gpus": 2, "env_vars": {VISIBLE: "3,5"}})
    assert devices(num_gpus=2) == ("3,5", ["3", "5"])


@pytest.mark.parametrize(
    ("switch", "with_none", "with_one"),
    [
        ("UNRELATED", None, "0"),
        ("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "", "0"),
        ("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", None, None),
    ],
)
def test_switches_decide_when_the_variable_is_set(monkeypatch, switch, with_none, with_one):
    monkeypatch.setenv(switch, "1")
    ray.init("local", num_cpus=1, num_gpus=1)
    assert devices(num_gpus=1) == (with_one, [0])
    assert devices() == (with_none, [])


def test_fractions_are_counted_for_each_device(cluster):
    start(cluster, *[{"num_gpus": 8}] * 2)
    actors = [Resident.options(num_cpus=0, num_gpus=0.6).remote() for _ in range(10)]
    places = get([actor.run.remote(lambda: (here(), visible())) for actor in actors])
    assert len(set(places)) == 10
    assert ray.available_resources()["GPU"] == 10


@pytest.mark.init(num_gpus=2)
def test_leftover_fractions_do_not_add_up_to_a_device(runtime):
    actors = [Resident.options(num_cpus=0, num_gpus=0.6).remote() for _ in range(3)]
    first, second, third = (actor.run.remote(visible) for actor in actors)
    assert sorted(get([first, second])) == ["0", "1"]
    assert not ray.wait([third], timeout=0.1)[0]
    ray.kill(actors[0])
    assert get(third) == get(first)


@pytest.mark.init(num_gpus=4)
@pytest.mark.parametrize("max_calls", [0, 1])
def test_a_process_never_serves_two_sets_of_devices(runtime, max_calls):
    probe = ray.remote(max_calls=max_calls)(lambda: (os.getpid(), visible()))
    pids, seen = zip(*(get(probe.options(num_gpus=n).remote()) for n in (1, 4, 0)), strict=True)
    assert seen == ("0", "0,1,2,3", None)
    assert len(set(pids)) == 3


@pytest.mark.init(num_gpus=1)
def test_a_device_is_free_only_once_its_process_has_exited(runtime, gate):
    @ray.remote(num_gpus=1)
    def slow_to_exit():
        import atexit

        atexit.register(gate.pass_through)
        return os.getpid()

    pid = get(slow_to_exit.remote())
    gate.wait_for_arrivals()
    successor = ray.remote(num_gpus=1)(lambda: is_running(pid)).remote()
    assert not ray.wait([successor], timeout=0.1)[0]
    gate.open()
    assert get(successor) is False


@pytest.mark.init(num_gpus=2)
def test_bundles_keep_their_own_shares_of_devices(runtime):
    group = placement_group([{"GPU": 0.5}, {"GPU": 1}, {"GPU": 0.5}])
    quarter = {"num_cpus": 0, "num_gpus": 0.25}
    actors = [Resident.options(**quarter, **inside(group, i)).remote() for i in (0, 0, 2, 2, 1)]
    *halves, whole = get([actor.run.remote(visible) for actor in actors])
    assert sorted(Counter([*halves, whole]).values()) == [1, 4]
    assert whole not in halves
    remove_placement_group(group)
    wait_until_all_is_free()
    assert devices(num_gpus=2) == ("0,1", [0, 1])


@pytest.mark.init(num_gpus=2)
def test_a_group_of_fractions_must_fit_device_by_device(runtime):
    assert not placement_group([{"GPU": 0.6}] * 3).wait(0)
    assert placement_group([{"GPU": 0.4}, {"GPU": 0.4}, {"GPU": 0.6}, {"GPU": 0.6}]).wait(0)
