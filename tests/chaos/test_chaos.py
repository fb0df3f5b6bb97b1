"""A few faults, on every run of the tests."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


@pytest.mark.timeout(300)
def test_a_few_faults_give_no_wrong_answer_hang_or_leak():
    kinds = ["kill_worker", "kill_node", "interrupt_drivers", "kill_driver", "fill_disk"]
    command = [
        sys.executable,
        "-m",
        "tests.chaos",
        "--faults",
        "5",
        "--seed",
        "1",
        "--only",
        *kinds,
    ]

    outcome = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert "right answers" in outcome.stdout
