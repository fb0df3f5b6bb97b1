"""The runtime ends under an experiment."""

import os
import signal

import psutil
import pytest

import localray as ray
from localray import tune
from localray.exceptions import RayError
from tests.tune.trainables import count_up


def end_runtime(how, worker_pid):
    if how == "shutdown":
        ray.shutdown()
        return
    ancestors = [process.pid for process in psutil.Process(worker_pid).parents()]
    *_, daemon, control = ancestors[: ancestors.index(os.getpid())]
    os.kill(daemon if how == "daemon" else control, signal.SIGKILL)


@pytest.mark.init(num_cpus=1)
@pytest.mark.parametrize(
    ("how", "max_failures"), [("daemon", 0), ("daemon", -1), ("control", 0), ("shutdown", 0)]
)
def test_fit_raises_and_no_trial_is_blamed(fit, tmp_path, gate, caplog, how, max_failures):
    def train(config):
        count_up({"steps": 1})
        gate.pass_through()
        count_up({"steps": 2})

    class EndsRuntime(tune.Callback):
        def on_step_end(self, **info):
            if gate.arrivals() and not (tmp_path / "ended").exists():
                (tmp_path / "ended").touch()
                end_runtime(how, gate.arrivals()[0])

    retries = tune.FailureConfig(max_failures)
    with pytest.raises(RayError):
        fit(train, num_samples=2, failure_config=retries, callbacks=[EndsRuntime()])
    assert f"Tuner.restore('{tmp_path}/exp'" in caplog.text
    assert how != "shutdown" or not ray.is_initialized()

    ray.shutdown()
    ray.init("local", num_cpus=2)
    gate.open()
    results = tune.Tuner.restore(tmp_path / "exp", train).fit()

    assert [list(result.metrics_dataframe["step"]) for result in results] == [[1, 2], [1, 2]]
