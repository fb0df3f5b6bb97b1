import dataclasses
import logging

import pytest

from localray import train
from localray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from tests.cluster.conftest import cluster  # noqa: F401
from tests.tune.conftest import s3, s3_library, server  # noqa: F401


def _taken(options, config):
    names = {field.name for field in dataclasses.fields(config)} & options.keys()
    return {name: options.pop(name) for name in names}


@pytest.fixture
def trainer(tmp_path):
    """Makes a trainer whose run is `tmp_path/"run"`. It takes the fields of all the configs."""

    def trainer(function, num_workers=2, kind=DataParallelTrainer, **options):
        scaling = train.ScalingConfig(
            num_workers=num_workers, **_taken(options, train.ScalingConfig)
        )
        run = train.RunConfig(
            failure_config=train.FailureConfig(**_taken(options, train.FailureConfig)),
            checkpoint_config=train.CheckpointConfig(**_taken(options, train.CheckpointConfig)),
            **{"name": "run", "storage_path": str(tmp_path), **_taken(options, train.RunConfig)},
        )
        return kind(function, scaling_config=scaling, run_config=run, **options)

    return trainer


@pytest.fixture
def fit(trainer):
    return lambda *args, **options: trainer(*args, **options).fit()


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a loaded machine a rank may be late, and must not be taken for one that lags."""
    monkeypatch.setenv("RAY_TRAIN_COLLECTIVE_WARN_INTERVAL_S", "120")


@pytest.fixture
def impatient(patient, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_COLLECTIVE_WARN_INTERVAL_S", "0.4")


class _Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.texts, self._triggers = [], []

    def emit(self, record):
        self.texts.append(record.getMessage())
        for phrase, action in self._triggers:
            if phrase in self.texts[-1]:
                action()

    def on(self, phrase, action):
        self._triggers.append((phrase, action))

    def having(self, phrase):
        found = [text for text in self.texts if phrase in text]
        assert found, self.texts
        return found[0]


@pytest.fixture
def said():
    """Train's warnings."""
    logging.getLogger("localray.train").addHandler(handler := _Warnings())
    yield handler
    logging.getLogger("localray.train").removeHandler(handler)
