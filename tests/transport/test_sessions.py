"""Ending all the processes of a session."""

import pytest

from localray.core import system
from localray.transport import processes
from tests.support import start_driver

FAMILIES = """
import os, signal, threading

for _ in range(30):
    if not os.fork():
        break
for _ in range(2):
    for _ in range(20):  # Threads use up pids, so that a child's is far from its parent's.
        (thread := threading.Thread()).start()
        thread.join()
    if os.fork():
        os.write(1, b"+")
        os.wait()
        os.write(1, b"!")
        break
signal.pause()
"""


@pytest.mark.parametrize("is_linux", sorted({system.LINUX, False}))
def test_no_process_sees_its_child_killed(tmp_path, monkeypatch, is_linux):
    monkeypatch.setattr(system, "LINUX", is_linux)
    with start_driver(tmp_path, FAMILIES, start_new_session=True) as leader:
        try:
            assert leader.stdout.read(62) == "+" * 62
        finally:
            processes.kill_session(leader.pid)

        assert leader.stdout.read() == ""
