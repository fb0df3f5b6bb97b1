"""The benchmark harness runs and reports truthfully. Nothing here asserts on real speed."""

import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import report, soak
from benchmarks.curves import half_way
from benchmarks.engines import ENGINES
from benchmarks.processes import Processes
from benchmarks.rounds import Results, run_rounds
from benchmarks.session import Session
from benchmarks.workloads import SUITES, load_workloads
from tests.support import is_running

WORKLOADS = load_workloads()


def run_benchmarks(*arguments, module="benchmarks"):
    command = [sys.executable, "-m", module, *arguments]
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


@pytest.mark.parametrize("suite", [s for s in SUITES if s not in ("hosts", "scale", "train")])
def test_every_workload_runs_and_is_reported(suite):
    scale = "0.001" if suite == "tune" else "0.01"

    run = run_benchmarks(suite, "--engines", "localray", "pool", "--rounds", "1", "--scale", scale)

    assert run.returncode == 0, run.stderr
    table = parse_table(run.stdout)
    workloads = load_workloads([suite]).values()
    assert list(table) == [workload.title for workload in workloads]
    for workload in workloads:
        row = table[workload.title]
        if workload.needs and not ENGINES["localray"].can_import(workload.needs):
            assert row["localray"] == "skipped", row
            continue
        assert re.fullmatch(r"-?[\d,.]+", row["localray"]), row  # Added memory can be negative.
        assert (row.get("Pool", "-") == "-") == ("pool" in workload.skip), row
    assert re.search(r"\d+ CPUs .* Python 3\.\d+", run.stdout)
    assert re.search(r", localray \d", run.stdout) or all(w.probe for w in workloads)


def test_every_workload_of_the_scale_suite_runs():
    first, *others = load_workloads(["scale"]).values()
    workloads = [first, *(replace(workload, reference=None) for workload in others)]  # For time.

    results = run_rounds([ENGINES["localray"]], workloads, rounds=1, scale=0.001)

    measured = {key for key, (sample,) in results.samples.items() if sample > 0}
    assert measured == {(first.name, "reference"), *((w.name, "localray") for w in workloads)}


def test_every_workload_of_the_train_suite_runs():
    if not ENGINES["localray"].can_import("torch"):
        pytest.skip("could not import 'torch'")
    # torchrun runs the same functions, and would import torch in six more processes.
    workloads = [replace(row, reference=None) for row in load_workloads(["train"]).values()]

    results = run_rounds([ENGINES["localray"]], workloads, rounds=1, scale=0.01)

    measured = {name for (name, _), (sample,) in results.samples.items() if sample > 0}
    assert measured == {workload.name for workload in workloads}


def test_a_rate_is_compared_with_each_peer_by_its_median():
    row = row_for("task_round_trip", localray=[1800, 2000, 2600], ray=[100], pool=[4000])

    assert row["localray"] == "2,000 ±20%"
    assert (row["Ray"], row["Pool"]) == ("100 (20.0x)", "4,000 (0.50x)")


@pytest.mark.parametrize(
    ("ours", "rays", "cell"), [(10, 60, "60.0 (6.00x)"), (40, 10, "10.0 (0.25x)"), (0, 5, "5.00")]
)
def test_a_cost_is_better_when_lower(ours, rays, cell):
    assert row_for("import_time", localray=[ours], ray=[rays])["Ray"] == cell


def test_a_reference_is_named_beside_its_figure():
    row = row_for("queued_tasks", localray=[70], reference=[100])

    assert row["Reference"] == "a tenth: 100 (0.70x)"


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


def test_a_row_whose_library_is_missing_is_skipped_with_a_note():
    engines = [ENGINES["pool"]]
    workloads = [
        replace(WORKLOADS["task_burst"], needs="no_such_library"),
        replace(WORKLOADS["task_round_trip"], needs="numpy"),
    ]

    results = run_rounds(engines, workloads, rounds=1, scale=0.01)

    text = report.render(engines, workloads, results)
    assert [*results.samples] == [("task_round_trip", "pool")]
    assert not results.failures
    assert parse_table(text)[workloads[0].title]["Pool"] == "skipped"
    assert "Skipped task_burst on Pool, whose interpreter lacks no_such_library." in text


def test_the_busy_neighbour_ends_with_its_row():
    with closing(Session(ENGINES["pool"], cpus=1, scale=0.01)) as session:
        before = session.idle_processes().find()

        session.measure(WORKLOADS["busy_neighbour_round_trip"])

        assert session.idle_processes().find() == before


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


def test_an_unknown_suite_is_named():
    run = run_benchmarks("macro")

    assert run.returncode == 2
    assert "macro is neither a suite nor a workload" in run.stderr


@pytest.mark.parametrize(
    ("shares", "size"),
    [
        ((0.1, 0.25, 0.75), "320 µs"),
        ((0.6, 0.4, 0.5), "1 ms"),
        ((0.6, 0.7, 0.9), "under 10 µs"),
        ((0.1, 0.6, 0.4), "over 1 ms"),
    ],
)
def test_half_the_speed_up_is_reached_where_the_curve_last_rises_through_it(shares, size):
    assert half_way(list(zip((10, 100, 1000), shares, strict=True))) == size


def test_the_chart_shows_the_task_sizes_that_were_measured(tmp_path):
    figures = tmp_path / "grain.json"
    options = "--engines", "pool", "--rounds", "1", "--scale", "0.01", "--save", str(figures)

    run = run_benchmarks(*options, module="benchmarks.grain")
    chart = run_benchmarks(str(figures), module="benchmarks.chart")

    assert run.returncode == 0, run.stderr
    curve = json.loads(figures.read_text())["curves"]["Pool"]
    assert all(0 < share <= 1 for _, share in curve)
    svg = ElementTree.fromstring(chart.stdout)
    assert len(svg.find("{*}polyline").get("points").split()) == len(curve)
    assert f"Pool: {half_way(curve)}" in svg.itertext()


@pytest.mark.parametrize(
    ("usage_at", "growing"),
    [
        (lambda cycle: (50 + 5 * min(cycle, 9), 20 + cycle % 2, 3), []),
        (lambda cycle: (50 + cycle, 20, 3), ["megabytes"]),
        (lambda cycle: (50, 20 + cycle, 3 + cycle // 10), ["descriptors", "threads"]),
    ],
)
def test_the_soak_tells_a_leak_from_a_cache_that_fills(usage_at, growing):
    assert soak.judge([soak.Usage(*usage_at(cycle)) for cycle in range(30)])[1] == growing


def test_the_soak_samples_each_process_after_each_cycle():
    histories = soak.soak(seconds=0, pause=0, scale=0.01)

    assert sum(len(history) == 3 for history in histories.values()) >= 5
    assert all(min(usage) > 0 for usage in histories[soak.TOTAL])
