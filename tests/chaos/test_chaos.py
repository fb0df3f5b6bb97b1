"""A few faults, on every run of the tests."""

import subprocess
import sys
from pathlib import Path

from tests.hosts.lab import need_namespaces

ROOT = Path(__file__).parent.parent.parent


def strike(*kinds, options=()):
    command = [sys.executable, "-m", "tests.chaos", f"--faults={len(kinds)}", "--seed=1", *options]

    outcome = subprocess.run([*command, "--only", *kinds], cwd=ROOT, capture_output=True, text=True)

    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert "right answers" in outcome.stdout


def test_a_few_faults_give_no_wrong_answer_hang_or_leak():
    strike("kill_worker", "kill_node", "interrupt_drivers", "kill_driver", "fill_disk")


def test_nor_do_faults_between_hosts():
    need_namespaces()

    strike("drop_link", "limit_control", "lose_siblings", options=["--hosts", "--core"])
