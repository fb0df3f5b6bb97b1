import os

import pytest

import localray as ray
from localray import tune
from localray.tune.execution.resource_managers import why_infeasible
from tests.support import wait_until
from tests.tune.trainables import count_up


def test_resources_may_depend_on_the_config_and_all_come_back(fit):
    def assigned(config):
        tune.report({"cpus": ray.get_runtime_context().get_assigned_resources()["CPU"]})

    sized = tune.with_resources(assigned, lambda config: {"cpu": config["n"]})
    results = fit(sized, {"n": tune.grid_search([2, 0.5, 1])})

    assert [result.metrics["cpus"] for result in results] == [2, 0.5, 1]
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "both CPUs are free")


@pytest.mark.init(num_cpus=4, num_gpus=1)
def test_two_trials_share_a_gpu_and_a_third_waits(fit, gate):
    running = []

    def on_gpu(config):
        gate.arrive()
        gate.wait_for_arrivals(2)
        tune.report({"devices": os.environ["CUDA_VISIBLE_DEVICES"]})

    class Watch(tune.Callback):
        def on_trial_start(self, trials, **info):
            running.append(sum(trial.status == "RUNNING" for trial in trials))

    half = tune.with_resources(on_gpu, {"cpu": 1, "gpu": 0.5})
    results = fit(half, num_samples=3, callbacks=[Watch()])

    assert [result.metrics["devices"] for result in results] == ["0"] * 3
    assert max(running) == 2


def test_a_trials_tasks_run_in_its_spare_bundle(fit):
    def parent(config):
        child = ray.remote(lambda: ray.util.get_current_placement_group().id)
        tune.report({"same": ray.get(child.remote()) == ray.util.get_current_placement_group().id})

    bundles = tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}])
    results = fit(tune.with_resources(parent, bundles), num_samples=2)

    assert [result.metrics["same"] for result in results] == [True, True]


def test_tasks_run_although_the_trials_hold_every_cpu(fit, gate):
    def parent(config):
        gate.arrive()
        gate.wait_for_arrivals(2)
        tune.report({"answer": ray.get(ray.remote(lambda: 42).remote())})

    assert [result.metrics["answer"] for result in fit(parent, num_samples=2)] == [42, 42]


def test_a_task_larger_than_the_trials_bundles_fails_instead_of_hanging(fit):
    def parent(config):
        ray.get(ray.remote(num_cpus=2)(lambda: 42).remote())

    assert "bundle" in str(fit(parent).errors[0])


def test_a_trial_that_no_node_can_hold_is_named_at_once(fit):
    with pytest.raises(tune.TuneError, match=r"count_up_\w+ can never start.*'GPU': 1"):
        fit(tune.with_resources(count_up, {"gpu": 1}))


@pytest.mark.parametrize(
    ("cpus", "strategy", "reason"),
    [
        ([2, 2], "PACK", None),
        ([3], "PACK", "no node can hold"),
        ([2, 2, 1], "PACK", "add up to"),
        ([2, 1], "STRICT_PACK", "no node can hold"),
        ([1, 1, 1], "STRICT_SPREAD", "needs 3 nodes"),
    ],
)
def test_bundles_are_checked_against_the_nodes(cpus, strategy, reason):
    needs = tune.PlacementGroupFactory([{"CPU": n} for n in cpus], strategy)

    found = why_infeasible(needs, [{"CPU": 2}, {"CPU": 2}])

    assert found is None if reason is None else reason in found


def test_a_trial_goes_on_from_its_checkpoint_on_another_node_when_its_own_dies(tmp_path):
    from localray.cluster_utils import Cluster

    def located(config):
        count_up(config)
        tune.report({"node": ray.get_runtime_context().get_node_id()})

    class ReplaceNode(tune.Callback):
        replacement = None

        def on_trial_result(self, result, **info):
            if result.get("step") == 2:
                cluster.remove_node(doomed, allow_graceful=False)
                self.replacement = cluster.add_node(num_cpus=1)

    cluster, callback = Cluster(), ReplaceNode()
    try:
        cluster.add_node(num_cpus=0)
        doomed = cluster.add_node(num_cpus=1)
        ray.init(cluster.address)
        analysis = tune.run(
            located, storage_path=tmp_path, max_failures=1, callbacks=[callback], verbose=0
        )
    finally:
        ray.shutdown()
        cluster.shutdown()

    (trial,) = analysis.trials
    assert trial.last_result["node"] == callback.replacement.unique_id
    assert list(analysis.trial_dataframes[trial.trial_id]["start"][:4]) == [0, 0, 2, 2]
