"""A Dataset as a value in a search space."""

import dataclasses

import pytest

import localray as ray
from localray import data, tune
from localray.training import codec


class Passing:
    def __call__(self, batch):
        return batch


def inverse_sum(config):
    """Fails on a Dataset of zeros."""
    batches = config["data"].map_batches(Passing).iter_batches()
    tune.report({"inverse": 1 / sum(int(batch["x"].sum()) for batch in batches)})


def new_runtime():
    ray.shutdown()
    ray.init("local", num_cpus=2)


def test_a_restore_takes_the_newly_given_datasets(fit, tmp_path):
    def space(*values):
        return {"data": tune.grid_search([data.from_items([{"x": x}]) for x in values])}

    def restore(**options):
        return tune.Tuner.restore(tmp_path / "exp", inverse_sum, resume_errored=True, **options)

    assert fit(inverse_sum, space(2, 0)).num_errors == 1
    new_runtime()

    assert restore().get_results()[0].metrics["inverse"] == 0.5
    with pytest.raises(tune.TuneError, match=r"Dataset\(.*num_rows=1.*Pass param_space"):
        restore().fit()
    results = restore(param_space=space(8, 4)).fit()

    assert [result.metrics["inverse"] for result in results] == [0.5, 0.25]
    assert results[1].config["data"].take() == [{"x": 4}]
    assert len(results.get_dataframe()) == 2


def test_a_dataset_of_files_is_stored_and_need_not_be_given_again(fit, tmp_path):
    (tmp_path / "a.csv").write_text("x\n0\n")
    doubled = data.read_csv(tmp_path / "a.csv").map(lambda row: {"x": 2 * row["x"]})
    assert fit(inverse_sum, {"data": doubled}).num_errors == 1
    new_runtime()
    (tmp_path / "a.csv").write_text("x\n5\n")

    results = tune.Tuner.restore(tmp_path / "exp", inverse_sum, resume_errored=True).fit()

    assert results[0].metrics["inverse"] == 0.1


def test_no_object_that_holds_a_ref_or_an_actor_is_stored(runtime):
    @dataclasses.dataclass
    class Box:
        content: object

    for content in ray.put(1), ray.remote(Passing).remote():
        assert isinstance(codec.decode(codec.encode(Box([content]))), codec.Unloadable)
    assert codec.decode(codec.encode(Box([1]))) == Box([1])
