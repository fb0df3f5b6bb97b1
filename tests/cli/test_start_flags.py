"""The flags of `ray start` beyond the everyday ones."""

import numpy as np
import pytest

import localray as ray
from tests.cli.test_cli import START, localray, start
from tests.support import PATIENCE


def test_each_flag_has_its_effect_or_none(tmp_path):
    pytest.importorskip("yaml")
    labels, spill = tmp_path / "labels.yaml", tmp_path / "spill"
    labels.write_bytes('zone: "a"\r\nrack: "7"\r\n'.encode("utf-8-sig"))
    start(
        *("--memory=1000", f"--object-store-memory={2**20}", "--labels=zone=b"),
        *(f"--labels-file={labels}", f"--object-spilling-directory={spill}"),
        '--system-config={"enable_infeasible_task_early_exit": true}',
        *("--dashboard-host=0.0.0.0", "--min-worker-port=8080", "--no-monitor", "-vv"),
    )
    try:
        with ray.init():
            (node,) = ray.nodes()
            assert node["Resources"]["memory"] == 1000
            assert node["Labels"].items() >= {"zone": "b", "rack": "7"}.items()
            with pytest.raises(ray.exceptions.TaskUnschedulableError):
                ray.get(ray.remote(memory=1001)(lambda: None).remote(), timeout=PATIENCE)
            _kept = ray.put(np.zeros(2**20))
            assert any(path.stat().st_size >= 2**23 for path in spill.rglob("*"))
    finally:
        localray("stop")


def test_a_head_on_loopback_does_not_invite_other_hosts():
    output = localray(*START)
    localray("stop")

    assert "No other host can reach" in output and "ssh" not in output


def test_a_bad_value_is_explained_and_starts_nothing(tmp_path):
    pytest.importorskip("yaml")
    (labels := tmp_path / "labels.yaml").write_text("rack: 7")

    assert "numbers in quotes" in localray(*START, f"--labels-file={labels}", status=2)
    assert "no setting 'nope'" in localray(*START, '--system-config={"nope": 1}', status=2)
    joining = ("start", "--address=127.0.0.1:1", "--system-config={}")
    assert "is the head's" in localray(*joining, status=2)
