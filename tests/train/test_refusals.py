"""Bad input is refused before anything trains, with the remedy."""

import threading

import pytest

import localray as ray
from localray import train, tune
from localray.train.data_parallel_trainer import DataParallelTrainer
from localray.train.torch import TorchConfig


def never():
    raise AssertionError("It has trained.")


async def asynchronous():
    pass


def generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "error", "text"),
    [
        (lambda a, b: 0, {}, ValueError, r"takes \(a, b\). Put its arguments in train_loop_config"),
        (None, {}, TypeError, "must be a plain function"),
        (ray.remote(never), {}, TypeError, "must be a plain function"),
        (asynchronous, {}, TypeError, "would train nothing"),
        (generator, {}, TypeError, "would train nothing"),
        (never, {"num_workers": 1.5}, TypeError, "num_workers must be an integer"),
        (never, {"num_workers": (0, 2)}, ValueError, "least of num_workers must be at least 1"),
        (never, {"num_workers": tune.choice([1])}, ValueError, "belongs in a Tuner's param_space"),
        (never, {"resources_per_worker": {"cpu": 1}}, ValueError, "write 'CPU' for 'cpu'"),
        (never, {"resources_per_worker": {"CPU": -1}}, ValueError, "must be a number >= 0"),
        (never, {"placement_strategy": "pack"}, ValueError, "must be one of"),
        (never, {"use_tpu": True}, NotImplementedError, "TPUs"),
        (never, {"validation_config": object()}, NotImplementedError, "Validate in the training"),
        (never, {"datasets": {"train": [1]}}, ValueError, "not a `ray.data.Dataset`, but a list"),
        (never, {"resume_from_checkpoint": "/a"}, TypeError, "must be a Checkpoint"),
        (never, {"name": 3}, TypeError, "name must be a str"),
        (never, {"stop": {"epoch": 1}}, ValueError, "Give the trainer to a Tuner"),
        (never, {"checkpoint_frequency": 1}, ValueError, r"hands its checkpoints to report\(\)"),
        (never, {"callbacks": [tune.Callback()]}, ValueError, "Tune's callbacks need a Tuner"),
    ],
)
def test_a_wrong_argument(fit, tmp_path, function, options, error, text):
    with pytest.raises(error, match=text):
        fit(function, **options)

    assert not ray.is_initialized() and not list(tmp_path.iterdir())


def test_a_wrong_config():
    with pytest.raises(TypeError, match="scaling_config must be a ScalingConfig"):
        DataParallelTrainer(never, scaling_config={"num_workers": 2})
    with pytest.raises(ValueError, match="init_method must be 'env' or 'tcp'"):
        TorchConfig(init_method="file")


def test_what_the_cluster_cannot_run(runtime, fit, tmp_path):
    lock = threading.Lock()
    for options, text in [
        ({"num_workers": 3}, r"needs 3 workers of \{'CPU': 1.0\}, but the cluster has room for 2"),
        ({"use_gpu": True}, r"It has \{'GPU': 0\} in all. Ask for less in ScalingConfig"),
        ({"placement_strategy": "STRICT_SPREAD"}, "with STRICT_SPREAD, but the cluster has room"),
        ({"label_selector": {"zone": "a"}}, r"on nodes labelled \[\{'zone': 'a'\}\]"),
    ]:
        with pytest.raises(ValueError, match=text):
            fit(never, **options)
    with pytest.raises(TypeError, match=r"function or its config cannot be sent.*lock"):
        fit(lambda: lock)
    with pytest.raises(ValueError, match="env_var"):
        fit(never, worker_runtime_env={"env_var": {}})

    assert not list(tmp_path.iterdir())


def test_storage_that_cannot_hold_the_run(fit, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp" / "experiment_state-1.json").touch()

    with pytest.raises(ValueError, match="Give RunConfig a storage_path that can be written"):
        fit(never, 0, storage_path=tmp_path / "file")
    with pytest.raises(ValueError, match="holds a Tune experiment"):
        fit(never, 0, name="exp")
    with pytest.raises(ValueError, match="absent, which does not exist"):
        fit(never, 0, resume_from_checkpoint=train.Checkpoint(tmp_path / "absent"))
    with pytest.raises(ValueError, match="is in use by another run"):
        fit(lambda: fit(never, 0), 0)
