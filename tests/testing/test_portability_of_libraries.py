"""The portability check sees what Data, Train, Serve and Jobs have beyond Ray's."""

import pytest

from localray import data, serve, train, tune
from localray.job_submission import JobSubmissionClient
from localray.testing import PortabilityWarning
from localray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from tests.data import conftest as _data  # noqa: F401
from tests.serve import conftest as _serve  # noqa: F401
from tests.support import wait_until


@pytest.fixture
def check(runtime, monkeypatch):
    """Each use is flagged by its phrase, in the line of the test that has it."""
    monkeypatch.setattr("localray.client.portability.inbox", inbox := [])

    def check(phrase, usage):
        with pytest.warns(PortabilityWarning, match=phrase) as caught:
            usage()
        assert (caught[0].filename, caught[0].lineno) == (__file__, usage.__code__.co_firstlineno)

    check.inbox = inbox
    return check


def test_data(check, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    dataset = data.range(2)

    check("patterns", lambda: data.read_csv(f"{tmp_path}/*.csv").count())
    check("bad_inputs", lambda: dataset.bad_inputs())
    check("resume=True", lambda: dataset.write_json(tmp_path / "out", resume=True))
    monkeypatch.setattr(data.DataContext.get_current(), "max_bad_rows", 1)
    check("max_bad_rows", lambda: data.range(2).map(lambda row: row).take_all())


def test_a_dialect_is_flagged_from_the_task_that_finds_it(check, tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n1;2\n")

    assert data.read_csv(tmp_path / "a.csv").take_all() == [{"x": 1, "y": 2}]

    assert "dialect" in wait_until(lambda: check.inbox, "it is flagged")[0]


def test_train(check, tmp_path):
    config = train.RunConfig(storage_path=str(tmp_path))
    trainer = DataParallelTrainer(lambda: train.report({"loss": 1}), run_config=config)
    result = trainer.fit()

    check("rank_metrics_dataframe", lambda: result.rank_metrics_dataframe)
    check("metadata", lambda: DataParallelTrainer(lambda: None, metadata={"a": 1}))
    check("restore", lambda: DataParallelTrainer.restore(result.path))
    check("given to a Tuner", lambda: tune.Tuner(trainer))


def test_serve(check):
    serve.start(http_options={"port": 0})

    check("get_url", lambda: serve.get_url())
    check("max_body_bytes", lambda: serve.HTTPOptions(max_body_bytes=100))


def test_jobs(check):
    client = JobSubmissionClient()

    check("retries", lambda: client.submit_job(entrypoint="true", max_retries=1))
    check("secrets", lambda: client.submit_job(entrypoint="true", secrets={"KEY": "hidden"}))
