"""A worker serves on when a caller stalls, and when it has no descriptor for a new one."""

import os
import resource
import signal
from contextlib import suppress

import pytest

import localray as ray
from localray.exceptions import ActorUnavailableError, RaySystemError
from tests import macos
from tests.support import PATIENCE, wait_until


def use_up_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    taken = []
    with suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    return taken


@ray.remote
class Server:
    def pid(self):
        return os.getpid()

    def weights(self, gate):
        gate.pass_through()
        return bytes(30_000)

    def fetch_weights(self, server, gate):
        return len(ray.get(server.weights.remote(gate)))

    def leak(self):
        self.taken = use_up_descriptors()

    def tidy(self):
        for descriptor in self.taken:
            os.close(descriptor)

    def run(self, function):
        return ray.get(function.remote())


def test_on_macos_a_stopped_caller_holds_up_no_other(monkeypatch, tmp_path, gate):
    macos.emulate(monkeypatch, tmp_path)
    ray.init(num_cpus=1)
    server, caller = Server.remote(), Server.remote()
    pid = ray.get(caller.pid.remote())
    fetched = caller.fetch_weights.remote(server, gate)
    gate.wait_for_arrivals()

    os.kill(pid, signal.SIGSTOP)
    gate.open()
    answered, _ = ray.wait([server.pid.remote()], timeout=PATIENCE)
    os.kill(pid, signal.SIGCONT)

    assert answered
    assert ray.get(fetched) == 30_000


def test_an_actor_with_no_descriptor_says_so_and_takes_a_new_caller_later(runtime, capfd):
    server, caller = Server.remote(), Server.remote()
    pid = ray.get(server.pid.remote())
    ray.get(server.leak.remote())

    waiting = caller.run.remote(server.pid)
    wait_until(lambda: "ulimit -n" in capfd.readouterr().err, "the cause is shown")
    ray.get(server.tidy.remote())

    assert ray.get(waiting, timeout=PATIENCE) == pid


def test_an_actor_whose_shortage_lasts_fails_the_new_callers_call_and_lives_on(runtime):
    server, caller = Server.remote(), Server.remote()
    pid = ray.get(server.pid.remote())
    ray.get(server.leak.remote())

    with pytest.raises(ActorUnavailableError, match=r"actor cannot accept.*ulimit -n"):
        ray.get(caller.run.remote(server.pid), timeout=PATIENCE)

    ray.get(server.tidy.remote())
    assert ray.get(caller.run.remote(server.pid), timeout=PATIENCE) == pid


def test_an_error_keeps_its_class_when_there_is_no_descriptor_left(runtime):
    server = Server.remote()
    server.leak.remote()

    with pytest.raises(OSError, match="Too many open files"):
        ray.get(server.__ray_call__.remote(lambda _: os.dup(1)))
    with pytest.raises(RaySystemError, match="ulimit -n"):
        ray.get(server.__ray_call__.remote(lambda _: ray.put(bytes(200_000))))


def test_a_worker_whose_tasks_left_it_no_descriptor_is_replaced_at_no_cost():
    ray.init(num_cpus=1)
    pid = ray.remote(max_retries=0)(lambda: os.getpid())
    caller = Server.options(num_cpus=0).remote()
    ray.get(caller.pid.remote())
    first = ray.get(ray.remote(lambda: use_up_descriptors() and os.getpid()).remote())

    assert ray.get(caller.run.remote(pid), timeout=PATIENCE) != first
