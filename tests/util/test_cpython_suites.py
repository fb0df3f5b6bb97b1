"""CPython's own tests pass on our pool and executor, where this Python has them installed."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("which", "module", "at_least"),
    [("pool", "test._test_multiprocessing", 20), ("executor", "test.test_concurrent_futures", 10)],
)
def test_the_standard_tests_pass(which, module, at_least):
    if not (find_spec("test") and find_spec(module)):
        pytest.skip(f"this Python has no {module}")
    command = [sys.executable, "-m", "tests.util.cpython_suites", which]

    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert int(re.search(r"Ran (\d+) tests", run.stderr)[1]) >= at_least
