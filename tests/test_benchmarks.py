"""The benchmark harness runs and reports truthfully. Nothing here asserts on real speed."""

import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.engines import ENGINES
from benchmarks.processes import Processes
from benchmarks.rounds import Results, run_rounds
from benchmarks.session import Session
from benchmarks.workloads import load_workloads
from tests.support import is_running

WORKLOADS = load_workloads()


def run_benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)


def parse_table(text):
    """The table as {title: {column: cell}}."""
    header, _rule, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in text.splitlines()
        if line.startswith("|")
    )
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def row_for(name, **samples):
    results = Results(3, 1, {(name, engine): values for engine, values in samples.items()})
    (row,) = parse_table(report.render([*ENGINES.values()], [WORKLOADS[name]], results)).values()
    return row


def test_every_workload_runs_and_is_reported():
    run = run_benchmarks("--engines", "localray", "pool", "--rounds", "1", "--scale", "0.01")

    assert run.returncode == 0, run.stderr
    table = parse_table(run.stdout)
    by_default = [workload for workload in WORKLOADS.values() if not workload.on_request]
    assert list(table) == [workload.title for workload in by_default]
    for workload in by_default:
        row = table[workload.title]
        assert re.fullmatch(r"[\d,.]+", row["localray"]), row
        assert (row["Pool"] == "-") == ("pool" in workload.skip), row
        assert ("unmeasured" in row["Result"]) == ("ray" in workload.at_least), row
    assert re.search(r"\d+ CPUs .* Python 3\.\d+.*, localray \d", run.stdout)


def test_a_rate_is_judged_against_each_peer_by_its_median():
    row = row_for("task_round_trip", localray=[1800, 2000, 2600], ray=[100], pool=[4000])

    assert (row["localray"], row["Ray"]) == ("2,000 ±20%", "100 (20.0x)")
    assert (row["Target"], row["Result"]) == ("10x Ray, 1x Pool", "met, **missed**")


@pytest.mark.parametrize(
    ("name", "samples", "verdict"),
    [
        ("import_time", {"localray": [10], "ray": [60]}, "met"),
        ("import_time", {"localray": [60], "ray": [10]}, "**missed**"),
        ("uneven_tasks", {"localray": [1.4], "reference": [1.25]}, "met"),
        ("uneven_tasks", {"localray": [1.5], "reference": [1.25]}, "**missed**"),
        ("idle_cpu", {"localray": [0], "ray": [5]}, "met"),
        ("idle_cpu", {"localray": [2], "ray": [5]}, "**missed**"),
    ],
)
def test_a_cost_is_better_when_lower(name, samples, verdict):
    assert row_for(name, **samples)["Result"] == verdict


def test_a_wrong_result_fails_its_row_and_spares_the_next(tmp_path, monkeypatch, capsys):
    (tmp_path / "shuffling_pool.py").write_text(
        "from benchmarks.adapters.pool import __version__, init, remote, shutdown\n"
        "def get(refs):\n"
        "    return [ref.get() for ref in refs[::-1]] if isinstance(refs, list) else refs.get()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    engines = [replace(ENGINES["pool"], api="shuffling_pool")]
    workloads = [WORKLOADS["task_burst"], WORKLOADS["task_round_trip"]]

    results = run_rounds(engines, workloads, rounds=1, scale=0.01)

    burst, round_trip = parse_table(report.render(engines, workloads, results)).values()
    assert burst["Pool"] == "failed"
    assert re.fullmatch(r"[\d,.]+", round_trip["Pool"])
    assert "Wrong result" in capsys.readouterr().err


def test_a_session_counts_its_driver_and_workers_and_leaves_none():
    with closing(Session(ENGINES["pool"], cpus=3, scale=0.01)) as session:
        found = session.idle_processes().find()

    assert len(found) >= 4
    assert not any(is_running(process.pid) for process in found)


def test_a_process_whose_parent_has_gone_is_still_found():
    processes = Processes()
    source = "import os, signal; print(pid) if (pid := os.fork()) else signal.pause()"
    command = [sys.executable, "-c", source]
    with subprocess.Popen(command, env=processes.environment, stdout=subprocess.PIPE) as parent:
        orphan = int(parent.stdout.readline())
    try:
        assert [process.pid for process in processes.find()] == [orphan]
    finally:
        processes.kill()


def test_a_missing_interpreter_for_ray_is_named(tmp_path):
    run = run_benchmarks("--ray-python", str(tmp_path / "python"))

    assert run.returncode == 2
    assert f"{tmp_path / 'python'} is not an executable" in run.stderr


def test_the_tune_workloads_run_when_they_are_named():
    names = [name for name, workload in WORKLOADS.items() if workload.on_request]
    options = "--engines", "localray", "--rounds", "1", "--scale", "0.001"

    run = run_benchmarks(*options, "--only", *names)

    assert run.returncode == 0, run.stderr
    figures = [row["localray"] for row in parse_table(run.stdout).values()]
    assert len(figures) == len(names)
    assert all(re.fullmatch(r"[\d,.]+", figure) for figure in figures), figures
