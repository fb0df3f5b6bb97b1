from pathlib import Path

from localray import tune
from localray.tune.schedulers import FIFOScheduler
from tests.tune.trainables import Counter, content_of

THREE = {"training_iteration": 3}


def test_a_class_is_stepped_until_it_stops_and_then_saved_and_cleaned_up(fit):
    class Tidy(Counter):
        def cleanup(self):
            Path(self.logdir, "cleaned").write_text(self.trial_id)

    (result,) = fit(Tidy, stop=THREE)

    assert list(result.metrics_dataframe["seen_iteration"]) == [0, 1, 2]
    assert content_of(result.checkpoint) == "3"
    assert Path(result.path, "cleaned").read_text() == result.metrics["trial_id"]


def test_a_class_without_checkpoints_ends_itself_with_done(fit):
    class Brief(tune.Trainable):
        def step(self):
            return {"done": self.iteration == 1}

    (result,) = fit(Brief)

    assert (result.metrics["training_iteration"], result.checkpoint) == (2, None)
    assert result.error is None


def test_checkpoint_frequency_saves_at_its_multiples(fit):
    config = tune.CheckpointConfig(checkpoint_frequency=2, checkpoint_at_end=False)

    (result,) = fit(Counter, stop={"count": 5}, checkpoint_config=config)

    assert [content_of(checkpoint) for checkpoint, _ in result.best_checkpoints] == ["2", "4"]


def test_a_paused_class_goes_on_from_its_dict_in_a_new_process(fit):
    class InDict(Counter):
        def save_checkpoint(self, checkpoint_dir):
            return {"count": self.count}

        def load_checkpoint(self, checkpoint):
            self.count = checkpoint["count"]

    class AlwaysPause(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE

    frame = fit(InDict, stop=THREE, scheduler=AlwaysPause())[0].metrics_dataframe

    assert list(frame["count"]) == list(frame["training_iteration"]) == [1, 2, 3]
    assert frame["pid"].nunique() == 3


def test_a_failing_save_fails_the_trial_and_leaves_no_checkpoint(fit):
    class Clumsy(Counter):
        def save_checkpoint(self, checkpoint_dir):
            super().save_checkpoint(checkpoint_dir)
            raise KeyError("dropped")

    (result,) = fit(Clumsy, stop=THREE)

    assert isinstance(result.error, KeyError)
    assert not list(Path(result.path).glob("*checkpoint*"))


def test_reset_config_spares_the_setup_of_a_reused_class(fit):
    class Reusable(tune.Trainable):
        def setup(self, config):
            self.resets = 0

        def reset_config(self, new_config):
            self.resets += 1
            return True

        def step(self):
            return {"resets": self.resets, "x": self.config["x"]}

    space = {"x": tune.grid_search([5, 6, 7])}
    results = fit(Reusable, space, stop=THREE, reuse_actors=True, max_concurrent_trials=1)

    assert [(r.metrics["resets"], r.metrics["x"]) for r in results] == [(0, 5), (1, 6), (2, 7)]
    assert [r.metrics["iterations_since_restore"] for r in results] == [3, 3, 3]


def test_with_parameters_reaches_setup(fit):
    class Given(tune.Trainable):
        def setup(self, config, data):
            self.data = data

        def step(self):
            return {"data": self.data, "done": True}

    assert fit(tune.with_parameters(Given, data=9))[0].metrics["data"] == 9


def test_a_class_can_be_driven_by_hand(tmp_path):
    first, second = Counter(), Counter()
    first.train()

    second.restore(first.save(tmp_path))

    expected = {"training_iteration": 2, "count": 2, "start": 1, "seen_iteration": 1}
    assert second.train().items() >= expected.items()


def test_timesteps_and_episodes_are_added_up_across_a_retry(fit):
    class Agent(Counter):
        def step(self):
            if (self.count, self.start) == (2, 0):
                raise ValueError("once")
            return {**super().step(), "timesteps_this_iter": 10, "episodes_this_iter": 2}

    (result,) = fit(
        Agent,
        stop={"timesteps_total": 30, "count": 9},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        failure_config=tune.FailureConfig(max_failures=1),
    )

    names = "timesteps_total", "episodes_total", "timesteps_since_restore"
    assert [result.metrics[name] for name in names] == [30, 6, 10]
