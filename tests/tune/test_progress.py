"""What an experiment prints: in a log, in a terminal and in a notebook."""

import io
import math
import re
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

from localray import tune
from localray.tune.progress import CLIReporter, ProgressCallback, ProgressReporter
from localray.tune.progress.drawing import as_rich, as_text
from localray.tune.progress.overview import Layout, summarise
from localray.tune.trial import Trial
from tests.tune.simulation import saved_and_loaded
from tests.tune.trainables import count_up

HOSTILE = "<img src=x>[red]\x1b[2J\n"


def trial(name, status, loss=None, **config):
    made = Trial("t", trial_id=name, config=config, evaluated_params=config)
    made.status = status
    if loss is not None:
        made.last_result = {"loss": loss, "n": {"other": 7}, "training_iteration": 3, "pid": 1}
    return made


TRIALS = [
    trial("a", "TERMINATED", 0.5, lr=0.1),
    trial("b", "TERMINATED", math.nan, lr=0.2),
    trial("c", "TERMINATED", 1 / 3, lr=0.3),
    trial("d", "RUNNING", lr=HOSTILE),
]


def printed(capsys, reporter):
    reporter.setup(total_samples=6, metric="loss", mode="min")
    reporter.report(TRIALS, True)
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]


def test_a_table_has_the_parameters_the_metrics_and_the_best_trial(capsys):
    (headline,), *lines = printed(capsys, CLIReporter(max_column_length=30))

    assert headline.endswith(": 3/6 trials finished (1 running, 3 terminated, 2 pending)")
    assert lines == [
        ["trial", "status", "lr", "loss", "n/other", "iter", "time (s)"],
        ["t_a", "TERMINATED", "0.1", "0.5", "7", "3"],
        ["t_b", "TERMINATED", "0.2", "nan", "7", "3"],
        ["t_c", "TERMINATED", "0.3", "0.333333", "7", "3"],
        ["t_d", "RUNNING", r"<img src=x>[red]\x1b[2J\n"],
        ["Best: t_c with loss=0.333333 at lr=0.3"],
    ]


def test_columns_line_up_after_letters_of_double_width():
    trials = [trial("a", "RUNNING", 1, word="学習率"), trial("b", "RUNNING", 2, word="abcdef")]

    _, _, wide, narrow = as_text(summarise(trials, 2, None, None, Layout()), "exp").splitlines()

    assert "学習率  1" in wide and "abcdef  2" in narrow


def test_a_result_is_shown_with_the_config_that_gave_it():
    mutated = trial("a", "PAUSED", 1, lr=2)
    mutated.last_result["config"] = {"lr": 5}

    assert summarise([mutated], 1, "loss", "min", Layout()).best == "Best: t_a with loss=1 at lr=5"


def test_columns_can_be_chosen_and_renamed(capsys):
    reporter = CLIReporter(metric_columns={"n/other": "N"}, parameter_columns=["absent"])
    reporter.add_metric_column("loss")

    assert printed(capsys, saved_and_loaded(reporter))[1] == [
        "trial",
        "status",
        "absent",
        "N",
        "loss",
    ]


@pytest.mark.parametrize(("by_metric", "shown"), [(False, ["t_c", "t_d"]), (True, ["t_c", "t_a"])])
def test_a_full_table_keeps_the_running_and_the_best_trials(capsys, by_metric, shown):
    lines = printed(capsys, CLIReporter(max_progress_rows=2, sort_by_metric=by_metric))

    assert [line[0] for line in lines[2:5]] == [*shown, "... and 2 more"]


def test_reports_are_throttled_but_the_last_is_always_made():
    reporter = CLIReporter(max_report_frequency=3600)
    assert reporter.should_report(TRIALS)

    reporter.report(TRIALS, False)

    assert not reporter.should_report(TRIALS)
    assert reporter.should_report(TRIALS, done=True)


def show_twice():
    callback = ProgressCallback(None, metric="loss", mode="min", total=4, name="exp")
    callback.on_step_end(iteration=0, trials=TRIALS[:1])
    callback.on_experiment_end(trials=TRIALS)


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def test_a_terminal_without_rich_gets_plain_text(monkeypatch):
    terminal = Terminal()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rich", None)
        patch.setattr(sys, "stdout", terminal)
        show_twice()

    assert "3/4 trials finished" in terminal.getvalue()
    assert "\x1b" not in terminal.getvalue()


def test_a_terminal_gets_a_progress_bar_and_one_table_that_is_redrawn(monkeypatch):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        show_twice()
        assert sys.stdout is terminal

    first, _, last = terminal.getvalue().rpartition("\x1b[1A\x1b[2K")  # Up, and erase the line.
    assert "1/4 trials finished" in first
    assert "3/4 trials finished" in last
    assert "━" in last
    assert "<img src=x>[red]" in last
    assert "\x1b[2J" not in last
    assert last.endswith("\x1b[?25h")  # The cursor is back.


@pytest.mark.parametrize("width", [35, 50, 80])
def test_a_narrow_terminal_loses_whole_columns_and_never_digits(width):
    config = {f"a_long_parameter_{i}": 1.23456e-5 for i in range(6)}
    overview = summarise([trial("a", "RUNNING", 9.87654e-7, **config)], 1, "loss", "min", Layout())
    console = Console(file=io.StringIO(), width=width)

    console.print(as_rich(overview, "exp", width))

    (row,) = (line.split() for line in console.file.getvalue().splitlines() if "RUNNING" in line)
    assert {"a", "RUNNING", "9.87654e-07", "3"} <= set(row)
    assert set(row) <= {"a", "RUNNING", "9.87654e-07", "3", "7", "1.23456e-05"}
    assert "No room for: " in console.file.getvalue()


def test_a_notebook_gets_one_html_table_that_is_updated(monkeypatch):
    import IPython.display

    shown = []

    def display(bundle, **options):
        shown.append(bundle)
        return SimpleNamespace(update=lambda bundle, raw: shown.__setitem__(-1, bundle))

    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=object()))
    monkeypatch.setattr(IPython.display, "display", display)

    show_twice()

    (bundle,) = shown
    assert '<progress max="4" value="3">' in bundle["text/html"]
    assert "<td>&lt;img src=x&gt;" in bundle["text/html"]


@pytest.mark.parametrize("verbose", [0, 1, 2])
def test_a_log_gets_plain_lines(fit, capsys, tmp_path, verbose):
    space = {"x": 2, "trap": tune.grid_search(["", str(tmp_path)])}

    fit(count_up, space, metric="score", mode="max", verbose=verbose)

    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert output.count("reported result") == (6 if verbose == 2 else 0)
    if verbose:
        assert "finished at iteration 4: score=8, step=4" in output
        assert re.search(r"Trial \S+ failed: ValueError: trapped \(see \S+error.txt\)", output)
        assert "2/2 trials finished (1 error, 1 terminated)" in output
        assert output.endswith(f"Results are in {tmp_path / 'exp'}\n")
    else:
        assert not output


def test_a_users_reporter_decides_when_and_what_to_show(fit, capsys):
    class AtTheEnd(ProgressReporter):
        def should_report(self, trials, done=False):
            return done

        def report(self, trials, done, *sys_info):
            print([trial.status for trial in trials])

    fit(count_up, progress_reporter=AtTheEnd(), verbose=1)

    assert capsys.readouterr().out.splitlines()[:-1] == ["['TERMINATED']"]


def test_a_bad_mode_is_refused():
    with pytest.raises(ValueError, match="mode must be"):
        tune.CLIReporter(mode="best")
