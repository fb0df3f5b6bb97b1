import dataclasses

import pytest

from localray import tune

_TUNE_FIELDS = {field.name for field in dataclasses.fields(tune.TuneConfig)}


@pytest.fixture
def fit(runtime, tmp_path):
    """Runs a quiet experiment in `tmp_path/"exp"`. Takes the fields of both configs."""

    def fit(trainable, param_space=None, **options):
        tuning = {name: options.pop(name) for name in _TUNE_FIELDS & options.keys()}
        run = {"name": "exp", "storage_path": tmp_path, "verbose": 0, **options}
        return tune.Tuner(
            trainable,
            param_space=param_space,
            tune_config=tune.TuneConfig(**tuning),
            run_config=tune.RunConfig(**run),
        ).fit()

    return fit
