"""`localray tune show`, and the example whose output recommends it."""

import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner

from localray import tune
from localray.cli.main import main
from localray.tune.progress.charts import Series, chart

HOSTILE = '"></title><script>alert(1)</script>'


def show(*arguments):
    return CliRunner().invoke(main, ["tune", "show", *map(str, arguments)])


def column(run, heading):
    assert run.exit_code == 0, run.output
    _, headings, *rows = (line for line in run.stdout.splitlines() if not line.startswith("Best"))
    start = re.search(rf"\b{heading}\b", headings).start()
    return [row[start:].partition(" ")[0] for row in rows]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture
def experiment(fit):
    def descend(config):
        for step in (1, 2, 3):
            tune.report({"loss": config["x"] / step, "size": config["x"]})

    space = {"x": tune.grid_search([6, math.nan, 3, 9]), HOSTILE: tune.choice([HOSTILE])}
    with pytest.warns(UserWarning, match="NaN"):
        return fit(descend, space, metric="loss", mode="min").experiment_path


def test_trials_are_printed_best_first(experiment):
    assert column(show(experiment), "loss") == ["1", "2", "3", "nan"]
    assert column(show(experiment, "--mode", "max"), "loss") == ["3", "2", "1", "nan"]
    assert (
        column(show(experiment, "--metric", "size", "--mode", "max", "--limit", 1), "x")[0] == "9"
    )
    assert "Did you mean 'loss'?" in show(experiment, "--metric", "los").stderr


@pytest.mark.parametrize("epochs", [[5, 10, 22], [7, 12, 22]])
def test_a_metric_that_is_not_in_every_result_ranks_alike_everywhere(fit, tmp_path, capsys, epochs):
    def train(config):
        for epoch in range(1, config["epochs"] + 1):
            validation = {} if epoch % 5 else {"val_acc": 0.5 + epoch / 50}
            tune.report({"loss": 1 / epoch, **validation})

    reporter = tune.CLIReporter(metric="val_acc", mode="max")
    space = {"epochs": tune.grid_search(epochs)}
    results = fit(train, space, progress_reporter=reporter, verbose=1)
    console = capsys.readouterr().out
    run = show(tmp_path / "exp", "--metric", "val_acc", "--mode", "max", "--html", tmp_path / "p")

    best = results.get_best_result("val_acc", "max")
    line = f"Best: train_{best.metrics['trial_id']} with val_acc=0.9 at epochs=22"
    page = Page((tmp_path / "p").read_text())
    assert line in console and line in run.stdout and line in page.text
    assert column(run, "val_acc") == ["0.9", "0.7", "0.6"]
    assert page.tags.count("circle") == 2 * len(epochs)


def test_fixed_parameters_and_a_crash_of_the_best_trial_are_shown(fit, tmp_path):
    def train(config):
        tune.report({"score": config["net"]["width"]})
        assert config["net"]["width"] != 2

    space = {"net": {"width": tune.grid_search([1, 2, math.inf]), "depth": 3}, "tag": HOSTILE}
    results = fit(train, space, metric="score", mode="max")
    run = show(tmp_path / "exp", "--html", tmp_path / "page.html")

    assert results.get_best_result().metrics["score"] == 2
    assert "with score=2 at net/width=2, but it crashed after iteration 1" in run.stdout
    assert f"Fixed: net/depth=3, tag={HOSTILE}\n" in run.stdout
    page = Page((tmp_path / "page.html").read_text())
    start = page.text.index("Fixed parameters")
    assert page.text[start + 2 : start + 6] == ["net/depth", "3", "tag", HOSTILE]
    assert any("but it crashed" in text for text in page.text)


def test_the_page_is_self_contained_and_config_text_stays_text(experiment, tmp_path):
    assert show(experiment, "--html", tmp_path / "page.html").exit_code == 0

    page = Page((tmp_path / "page.html").read_text())
    assert (page.tags.count("svg"), page.tags.count("polyline")) == (3, 3)
    assert HOSTILE in page.text
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & {name for name, _ in page.attributes}


def test_a_running_experiment_can_be_shown(fit, tmp_path):
    seen = []

    class Looks(tune.Callback):
        def on_trial_complete(self, **info):
            seen.append(show(tmp_path / "exp"))

    fit(lambda config: {"a": 1}, num_samples=2, max_concurrent_trials=1, callbacks=[Looks()])

    assert column(seen[1], "status") == ["TERMINATED", "RUNNING"]
    assert "pass --metric and --mode" in seen[1].stderr


def test_a_directory_without_an_experiment_gets_a_message(tmp_path):
    run = show(tmp_path)

    assert run.exit_code == 1
    assert f"There is no experiment in {tmp_path}" in run.stderr


@pytest.mark.parametrize(
    ("xs", "labels"),
    [
        ([1e-4, 1e-3, 1e-2, 0.1], {"0.0001", "0.001", "0.01", "0.1", "x (log scale)"}),
        ([1, 2, 3], {"1", "2", "3", "x"}),
        ([0, 0], {"0", "x"}),
        ([None, "b", 10, 2], {"2", "10", "None", "b"}),
    ],
)
def test_an_axis_suits_its_values(xs, labels):
    drawn = chart([Series("", [(x, 1e9)]) for x in xs], "x", "y", lines=False)

    assert labels <= set(Page(drawn).text)


@pytest.mark.parametrize(("ys", "name"), [([1, 0.01, 1e-4], "y (log scale)"), ([3, 2, 1], "y")])
def test_the_upright_axis_says_whether_it_is_logarithmic(ys, name):
    assert name in Page(chart([Series("", list(enumerate(ys)))], "x", "y", lines=True)).text


def test_the_example_finds_a_good_model(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "tune_digits.py"
    command = [sys.executable, example, "--trials", "3", "--storage", tmp_path]

    run = subprocess.run(command, capture_output=True, text=True, check=False)

    assert run.returncode == 0, run.stderr
    assert float(re.search(r"Best validation accuracy: ([\d.]+)%", run.stdout)[1]) > 90
    assert "3/3 trials finished (3 terminated)" in run.stdout
