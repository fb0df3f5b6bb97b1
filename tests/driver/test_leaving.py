"""`shutdown` waits for a job's last output, but not for a node that is stopped."""

import os
import signal

import localray as ray
from localray.driver import leaving
from tests.shortages import daemon_pid


def record_flushes(monkeypatch, first_is_answered=None):
    """The list that it returns says of each flush whether it was answered."""
    flush, outcomes = leaving._flush, []

    def recording(*args):
        outcomes.append(flush(*args) if outcomes or first_is_answered is None else False)
        return outcomes[-1]

    monkeypatch.setattr(leaving, "_flush", recording)
    return outcomes


def test_a_stopped_node_gets_no_second_wait(runtime, monkeypatch):
    ray.get(ray.remote(lambda: print("hello")).remote())
    outcomes = record_flushes(monkeypatch)
    os.kill(daemon_pid(), signal.SIGSTOP)

    ray.shutdown()

    assert outcomes == [False]


def test_a_slow_node_does(runtime, monkeypatch):
    outcomes = record_flushes(monkeypatch, first_is_answered=False)

    ray.shutdown()

    assert outcomes == [False, True]
