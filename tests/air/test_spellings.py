"""The older names of Tune's things."""

import sys

import pytest

from localray import air, tune
from localray.air import session
from localray.air.integrations.mlflow import MLflowLoggerCallback, setup_mlflow
from localray.air.integrations.wandb import WandbLoggerCallback, setup_wandb


def test_an_experiment_runs_with_the_older_names(runtime, tmp_path):
    def train(config):
        names = session.get_experiment_name(), session.get_trial_id(), session.get_trial_name()
        cpus = session.get_trial_resources().head_cpus
        session.report({"names": names, "place": session.get_trial_dir(), "cpus": cpus})

    run_config = air.RunConfig(
        "old",
        tmp_path,
        failure_config=air.FailureConfig(max_failures=1),
        checkpoint_config=air.CheckpointConfig(num_to_keep=1),
        verbose=0,
    )

    (result,) = tune.Tuner(train, run_config=run_config).fit()

    trial_id = result.metrics["trial_id"]
    assert isinstance(result, air.Result)
    assert result.metrics["names"] == ("old", trial_id, f"train_{trial_id}")
    assert (result.metrics["place"], result.metrics["cpus"]) == (result.path, 1)


def test_outside_a_trial_the_session_has_nothing():
    assert session.get_trial_id() is session.get_checkpoint() is None


@pytest.mark.parametrize(
    ("use", "package"),
    [
        (MLflowLoggerCallback, "mlflow"),
        (setup_mlflow, "mlflow"),
        (WandbLoggerCallback, "wandb"),
        (setup_wandb, "wandb"),
    ],
)
def test_a_missing_library_names_the_install_command(use, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)

    with pytest.raises(ImportError, match=f"pip install {package}$"):
        use()
