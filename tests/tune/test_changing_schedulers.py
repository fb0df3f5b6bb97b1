"""Schedulers that change a running trial: its resources, or its config along a PBT schedule."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import localray as ray
from localray import tune
from localray.tune import PlacementGroupFactory
from localray.tune.schedulers import (
    ASHAScheduler,
    PopulationBasedTraining,
    PopulationBasedTrainingReplay,
    ResourceChangingScheduler,
)
from localray.tune.schedulers.resource_changing_scheduler import (
    DistributeResources,
    DistributeResourcesToTopJob,
)
from tests.tune.simulation import saved_and_loaded

GOAL = {"metric": "score", "mode": "max"}


class Walker(tune.Trainable):
    """Its score is the sum of `x` over its steps, and it remembers the CPUs of each."""

    def setup(self, config):
        self.state = {"score": 0, "cpus": ""}

    def step(self):
        cpus = ray.get_runtime_context().get_assigned_resources()["CPU"]
        self.state["score"] += self.config["x"]
        self.state["cpus"] += str(int(cpus))
        return dict(self.state)

    def save_checkpoint(self, directory):
        return self.state

    def load_checkpoint(self, state):
        self.state = state


def cpus(*amounts):
    return [{"CPU": amount} for amount in amounts]


BOTH = {"CPU": 1, "GPU": 1}


@pytest.mark.parametrize(
    ("allocate", "nodes", "held", "expected"),
    [
        (DistributeResources(), cpus(8), cpus(1, 1, 1), cpus(3)),
        (DistributeResources(), cpus(8), cpus(1, 3, 3), cpus(2)),
        (DistributeResources(), cpus(8), cpus(6, 1, 1), cpus(3)),
        (DistributeResources(), cpus(2), cpus(1, 1, 1), cpus(1)),
        (DistributeResources(), cpus(2, 4), cpus(1), cpus(4)),
        (DistributeResources(), [{"CPU": 8, "GPU": 4}], cpus(1), cpus(8)),
        (DistributeResources(), [{"CPU": 8, "GPU": 4}], [BOTH, BOTH], [{"CPU": 4, "GPU": 2}]),
        (DistributeResources(increase_by={"CPU": 2}), cpus(8), cpus(1), cpus(7)),
        (DistributeResources(False, {"CPU": 2}, 2), cpus(8), cpus(1), cpus(5)),
        (DistributeResources(reserve_resources={"CPU": 3}), cpus(8), cpus(1), cpus(5)),
        (DistributeResources(True), cpus(8), cpus(1, 1), cpus(1, 1, 1, 1)),
        (DistributeResources(True), [{"CPU": 8, "GPU": 2}], [BOTH], [BOTH, BOTH]),
        (DistributeResources(True, {"CPU": 2}), cpus(8), cpus(1), cpus(1, 2, 2, 2)),
        (DistributeResources(True, {"CPU": 2}), cpus(2, 3, 3), cpus(1), cpus(1, 2, 2)),
        (DistributeResourcesToTopJob(), cpus(8), cpus(1, 1, 2), cpus(5)),
        (DistributeResourcesToTopJob(mode="min"), cpus(8), cpus(2, 1, 1), cpus(2)),
        (DistributeResourcesToTopJob(mode="min"), cpus(4), cpus(4, 1, 1), cpus(2)),
    ],
)
def test_the_first_trial_gets_its_share(allocate, nodes, held, expected, monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": n} for n in nodes])
    trials = [
        SimpleNamespace(
            placement_group_factory=PlacementGroupFactory([bundle]), last_result={"score": -rank}
        )
        for rank, bundle in enumerate(held)
    ]
    scheduler = saved_and_loaded(ResourceChangingScheduler(None, allocate))
    scheduler.prepare(**GOAL)
    base = PlacementGroupFactory([dict.fromkeys(held[0], 1)])
    scheduler.on_trial_add(None, SimpleNamespace(placement_group_factory=base))
    controller = SimpleNamespace(get_live_trials=lambda: trials)

    changed = scheduler.reallocate_trial_resources_if_needed(controller, trials[0], {})

    assert (changed or trials[0].placement_group_factory).bundles == expected


@pytest.mark.init(num_cpus=3)
def test_a_trial_grows_into_the_free_cpus_and_goes_on_from_its_checkpoint(fit):
    scheduler = ResourceChangingScheduler(ASHAScheduler(max_t=3))

    (result,) = fit(Walker, {"x": 1}, scheduler=scheduler, **GOAL)

    assert (result.metrics["score"], result.metrics["cpus"]) == (3, "133")


class CrashesOnce(tune.Callback):
    def __init__(self, marker, at):
        self.marker, self.at = marker, at

    def on_trial_result(self, result, **info):
        if result["training_iteration"] == self.at and not self.marker.exists():
            self.marker.touch()
            raise KeyError("the driver dies")


def restored(fit, tmp_path, at, space=None, **options):
    with pytest.raises(KeyError):
        fit(Walker, space, callbacks=[CrashesOnce(tmp_path / "crashed", at)], **options)
    return tune.Tuner.restore(str(tmp_path / "exp"), Walker).fit()


@pytest.mark.init(num_cpus=2)
def test_a_users_allocation_function_is_followed_across_a_restore(fit, tmp_path):
    def allocate(tune_controller, trial, result, scheduler):
        doubled = {"CPU": 2 * scheduler.base_trial_resources.head_cpus}
        return PlacementGroupFactory([doubled]) if result["training_iteration"] >= 2 else None

    scheduler = ResourceChangingScheduler(resources_allocation_function=allocate)

    (result,) = restored(fit, tmp_path, 3, {"x": 1}, scheduler=scheduler, stop={"score": 4})

    assert result.metrics["cpus"] == "1112"


def test_trials_must_begin_with_the_same_resources():
    scheduler = ResourceChangingScheduler()
    first, second = (
        SimpleNamespace(placement_group_factory=PlacementGroupFactory(cpus(n))) for n in (1, 2)
    )
    scheduler.on_trial_add(None, first)

    with pytest.raises(RuntimeError, match="the same resources"):
        scheduler.on_trial_add(None, second)


def test_a_replay_reaches_the_score_of_the_trial_that_it_follows(fit):
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: {"x": config["x"] * 3},
        synch=True,
    )
    options = {"stop": {"training_iteration": 5}, **GOAL}
    results = fit(Walker, {"x": tune.grid_search([1, 2])}, scheduler=pbt, **options)
    best = results.get_best_result()
    policy = Path(results.experiment_path, f"pbt_policy_{best.metrics['trial_id']}.txt")
    replay = PopulationBasedTrainingReplay(policy)

    (replayed,) = fit(Walker, scheduler=replay, name="replay", **options)

    assert replay.config == {"x": 2}
    assert replayed.metrics["score"] == best.metrics["score"] == 2 * 2 + 2 * 6 + 18
    assert replayed.config == best.config
    assert pbt.debug_string() == "PopulationBasedTraining: 4 checkpoints, 2 perturbs"


ROWS = [["a", "b", 2, 2, {"x": 1}, {"x": 10}], ["b", "a", 4, 4, {"x": 10}, {"x": 100}]]


def write_policy(path, rows=ROWS, encoding="utf-8", end="\n"):
    path.write_bytes("".join(json.dumps(row) + end for row in rows).encode(encoding))
    return path


@pytest.mark.parametrize("at", [2, 3])
def test_a_replay_is_restored(fit, tmp_path, at):
    scheduler = PopulationBasedTrainingReplay(write_policy(tmp_path / "policy"))

    (result,) = restored(fit, tmp_path, at, scheduler=scheduler, stop={"training_iteration": 5})

    assert result.metrics["score"] == 2 * 1 + 2 * 10 + 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_policy_that_an_editor_has_saved_is_read(tmp_path, encoding):
    path = write_policy(tmp_path / "policy", encoding=encoding, end="\r\n\r\n")

    assert PopulationBasedTrainingReplay(path).config == {"x": 1}


def test_a_replay_names_what_is_wrong(tmp_path):
    with pytest.raises(ValueError, match="Policy file not found"):
        PopulationBasedTrainingReplay(tmp_path / "none")
    with pytest.raises(ValueError, match=r"line 3 of .* is no replacement"):
        PopulationBasedTrainingReplay(write_policy(tmp_path / "policy", [*ROWS, {"x": 1}]))

    replay = PopulationBasedTrainingReplay(write_policy(tmp_path / "policy"))
    replay.on_trial_add(None, SimpleNamespace(trial_id="a"))
    with pytest.raises(ValueError, match="More than one trial"):
        replay.on_trial_add(None, SimpleNamespace(trial_id="b"))
