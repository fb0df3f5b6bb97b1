"""What Ray Train does too. These tests also run on Ray, where each fit takes half a minute."""

import os

import pytest

from localray import train
from localray.train.collective import barrier, broadcast_from_rank_zero
from tests.train.support import content, first_epoch, rank, report, report_epoch


def test_ranks_meet_and_their_best_checkpoints_are_kept(runtime, fit, tmp_path):
    def loop(config):
        context = train.get_context()
        assert context.get_world_size() == context.get_local_world_size() == 2
        assert (context.get_local_rank(), context.get_node_rank()) == (rank(), 0)
        assert context.get_experiment_name() == "run"
        assert train.get_checkpoint() is None
        assert broadcast_from_rank_zero({"from": rank()}) == {"from": 0}
        for epoch, loss in enumerate(config["losses"]):
            files = {f"shard-{rank()}": epoch, f"inner/{rank()}": loss}
            report({"loss": loss, "rank": rank()}, files, checkpoint_dir_name=f"epoch={epoch}")
        barrier()
        return [each.metrics["loss"] for each in train.get_all_reported_checkpoints()]

    result = fit(
        loop,
        train_loop_config={"losses": [3, 1, 2, 5, 4]},
        num_to_keep=2,
        checkpoint_score_attribute="loss",
        checkpoint_score_order="min",
    )

    assert result.return_value == [4, 2, 1]
    for each in (result, train.Result.from_path(result.path)):
        assert (each.path, each.error) == (str(tmp_path / "run"), None)
        assert each.metrics == {"loss": 4, "rank": 0}
        assert each.checkpoint.path == str(tmp_path / "run" / "epoch=4")
        best = each.get_best_checkpoint("loss", "min")
        assert content(best) == {"shard-0": 1, "shard-1": 1, "inner/0": 1, "inner/1": 1}
    assert sorted(path.name[6:] for path in tmp_path.glob("run/epoch=*")) == ["1", "2", "4"]


def test_a_failed_run_raises_the_ranks_error_and_goes_on_under_its_name(runtime, fit):
    def loop(config):
        for epoch in range(start := first_epoch(), 4):
            report_epoch(epoch, start=start)
            train.get_all_reported_checkpoints()
            barrier()
            if rank() == 1 and epoch in config["bad"]:
                os._exit(1) if epoch == 0 else {}["missing"]

    with pytest.raises(train.WorkerGroupError) as failure:
        fit(loop, train_loop_config={"bad": [0, 2]}, max_failures=1)
    result = fit(loop, train_loop_config={"bad": []})

    assert isinstance(failure.value, train.TrainingFailedError)
    assert "Training failed due to worker errors" in str(failure.value)
    assert isinstance(failure.value.worker_failures[1], KeyError)
    assert result.metrics == {"epoch": 3, "start": 3}


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({}, {"CPU": 1}),
        ({"num_workers": 2, "use_gpu": True}, {"GPU": 2}),
        ({"num_workers": (1, 3), "resources_per_worker": {"CPU": 2, "x": 1}}, {"CPU": 6, "x": 3}),
        ({"use_gpu": True, "resources_per_worker": {"CPU": 2}}, {"CPU": 2, "GPU": 1}),
        ({"use_gpu": True, "accelerator_type": "T4"}, {"GPU": 1, "accelerator_type:T4": 0.001}),
    ],
)
def test_what_the_workers_reserve(options, total):
    assert train.ScalingConfig(**options).total_resources == total


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"num_workers": (3, 2)},
        {"num_workers": (1, 2, 3)},
        {"resources_per_worker": {"GPU": 1}},
        {"num_workers": 2, "label_selector": [{"zone": "a"}]},
    ],
)
def test_a_scaling_config_that_contradicts_itself_is_refused(options):
    with pytest.raises(ValueError):
        train.ScalingConfig(**options)


def test_a_meeting_outside_a_worker_is_refused():
    with pytest.raises(RuntimeError, match="cannot be used outside of a Ray Train training"):
        barrier()
