"""Storage on several hosts. Here all share a disk, but fsspec's memory:// is a process's own."""

import os

import pytest

import localray as ray
from localray import tune
from localray.filesystems.location import Location
from localray.tune.execution.launcher import Launcher
from localray.tune.storage import reach


def report_directory(config):
    tune.report({"directory": os.getcwd(), "named": tune.get_context().get_trial_dir()})


@pytest.fixture
def driver_elsewhere(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")


def test_only_nodes_that_can_run_trials_on_other_hosts_are_asked():
    def node(ip, name, resources=("CPU",)):
        place = {"NodeManagerAddress": ip, "NodeManagerHostname": name}
        return place | {"Resources": dict.fromkeys(resources, 1)}

    elsewhere = [node("10.0.0.2", "here"), node("10.0.0.1", "there")]
    others = [node("10.0.0.1", "here"), node("10.0.0.3", "idle", resources=["memory"])]

    assert reach.nodes_elsewhere(elsewhere + others, ("10.0.0.1", "here")) == elsewhere


def test_shared_storage_passes_and_keeps_no_marker(fit, tmp_path, driver_elsewhere):
    assert fit(report_directory).num_errors == 0
    assert not list((tmp_path / "exp").glob("*.reach*"))


def test_storage_that_a_node_does_not_share_is_refused_before_any_trial(fit, driver_elsewhere):
    with pytest.raises(tune.TuneError, match=r"node \w+ on .* does not see.*Set storage_path"):
        fit(report_directory, storage_path="memory://private")

    assert Location("memory://private/exp").names() == []


def test_a_first_checkpoint_that_a_node_lacks_is_refused(runtime, tmp_path):
    with pytest.raises(tune.TuneError, match="/gone, the checkpoint to restore"):
        reach.probe(Location.of(tmp_path), ray.nodes(), f"{tmp_path}/gone")

    assert not list(tmp_path.iterdir())


def test_a_node_that_has_died_does_not_stop_the_run(runtime, tmp_path, caplog):
    gone = {**ray.nodes()[0], "NodeID": ray.NodeID.from_random().hex()}

    reach.probe(Location.of(tmp_path), [gone])

    assert "Could not check the storage" in caplog.text


def test_with_a_uri_a_trial_does_not_need_the_drivers_temp_directory(fit, leak_check, monkeypatch):
    assign = Launcher.assignment

    def as_from_another_host(*arguments):
        assignment = assign(*arguments)
        return assignment._replace(context=assignment.context._replace(trial_dir="/dev/null/trial"))

    monkeypatch.setattr(Launcher, "assignment", as_from_another_host)

    (result,) = fit(report_directory, storage_path="memory://runs")

    assert result.metrics["directory"] == result.metrics["named"]
    assert result.metrics["directory"].startswith(str(leak_check.temp))
