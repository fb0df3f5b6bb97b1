"""The test command ends by saying what to install for the tests that it skipped."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import PATIENCE, own_temp_folder

SKIPPERS = """
import unittest, pytest

@pytest.mark.parametrize("number", range(4))
def test_hosts(number):
    raise unittest.SkipTest("needs Slurm")

@pytest.mark.skipif(True, reason="needs torch")
def test_tensors(): ...

@pytest.mark.skipif(True, reason="needs a GIL")
def test_nothing_to_install(): ...
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_missing_thing_is_named_once_at_the_end(tmp_path, workers):
    (tmp_path / "test_some.py").write_text(SKIPPERS)
    (tmp_path / "test_whole.py").write_text("import pytest; pytest.importorskip('absent.part')")
    plugins = ("-p", "xdist.plugin", "-p", "tests.missing")
    variables = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }

    output = subprocess.check_output(
        [sys.executable, "-m", "pytest", "-ra", *plugins, "-n", workers, own_temp_folder(tmp_path)],
        cwd=tmp_path,
        env=os.environ | variables,
        text=True,
        timeout=2 * PATIENCE,
    )

    *_, heading, slurm, absent, torch, total = output.splitlines()
    assert "the skipped tests need" in heading and "7 skipped" in total
    assert slurm.startswith("Slurm: apt-get install slurmctld")
    assert absent == f"absent: {sys.executable} -m pip install absent"
    assert torch.startswith("torch: ")
