"""The controller, stepped by hand."""

import contextlib
import itertools

import pytest

from localray import tune
from localray.training.storage_context import StorageContext
from localray.tune.execution.resource_managers import (
    FixedResourceManager,
    PlacementGroupResourceManager,
)
from localray.tune.execution.tune_controller import TuneController
from localray.tune.experiment import Trial
from localray.tune.storage.reading import read_experiment
from tests.tune.trainables import count_up


@pytest.fixture
def new_controller(runtime, tmp_path):
    tune.register_trainable("count_up", count_up)
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            contextlib.closing(TuneController(storage=StorageContext(tmp_path, "exp"), **options))
        )


def summary(trials):
    return [
        (t.trial_id, t.status, t.last_result, t.metric_analysis, t.saved_checkpoints)
        for t in trials
    ]


@pytest.mark.parametrize("manager", [FixedResourceManager, PlacementGroupResourceManager])
def test_every_status_is_seen_and_storage_agrees_after_every_step(
    new_controller, tmp_path, manager
):
    controller = new_controller(resource_manager_factory=manager)
    keep_one = tune.CheckpointConfig(num_to_keep=1)
    seen = {Trial("count_up", checkpoint_config=keep_one): [Trial.PENDING] for _ in range(3)}
    for trial in seen:
        controller.add_trial(trial)

    while not controller.is_finished():
        controller.step()
        assert summary(read_experiment(tmp_path / "exp").trials) == summary(seen)
        assert sum(trial.status == Trial.RUNNING for trial in seen) <= 2
        for trial, statuses in seen.items():
            statuses.append(trial.status)

    for statuses in seen.values():
        assert [key for key, _ in itertools.groupby(statuses)] == [
            "PENDING",
            "RUNNING",
            "TERMINATED",
        ]


def test_what_is_written_for_a_trial_does_not_grow_with_their_number(new_controller, tmp_path):
    controller = new_controller(checkpoint_period=1e9)
    (journal,) = tmp_path.glob("exp/journal-*")
    (snapshot,) = tmp_path.glob("exp/experiment_state-*")
    before, sizes = snapshot.read_bytes(), [0]

    for _ in range(4):
        for _ in range(250):
            controller.add_trial(Trial("count_up", config={"text": "long" * 100}))
            controller.checkpoint()
        sizes.append(journal.stat().st_size)

    assert snapshot.read_bytes() == before
    assert sizes[4] - sizes[3] < 1.05 * sizes[1]
    assert len(read_experiment(tmp_path / "exp").trials) == 1000
