"""What a daemon keeps for jobs and environments that are gone is bounded."""

import socket
from types import SimpleNamespace

from localray.core.config import Config
from localray.node import forking, logs, plugins
from localray.node.logs import limit_runtime_log
from localray.protocol.messages import Output
from localray.transport.reactor import Reactor
from tests.support import run_driver


def test_the_log_of_workers_is_rotated(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_LARGEST_FILE", 100)

    for number in range(103):
        logs.append_to_log(bytes(tmp_path), Output(b"", "f", False, [f"{number:15}"]))

    lines = {path.name: path.read_text().split()[1::2] for path in tmp_path.iterdir()}
    assert lines == {
        "workers.log.1": ["95", "96", "97", "98", "99"],
        "workers.log": ["100", "101", "102"],
    }


def test_unused_environments_leave_no_entry_in_the_cache(tmp_path):
    source = """
        import os
        from localray.node.cache import UNUSED_KEPT, Cache
        from localray.transport import processes

        def use(number):
            Cache(b".").use(str(number), lambda path: number % 2 and open("missing"))

        for number in range(4 * UNUSED_KEPT - 1):
            os.waitpid(processes.fork(lambda: use(number)), 0)
        print(len(os.listdir("environments")) - UNUSED_KEPT)
    """
    assert run_driver(tmp_path, source)[0] == "1\n"


def test_only_the_latest_records_of_plugins_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_MOST_RECORDS", 3)
    monkeypatch.setattr(plugins.processes, "fork", lambda child: child())
    monkeypatch.setattr(plugins.os, "waitpid", lambda *_: (0, 0))
    monkeypatch.setattr(plugins, "_run", lambda *args: args[-1].write("{}"))

    for number in range(10):
        plugins.build(str(number), bytes(tmp_path), plugins.RuntimeEnvContext())

    assert len(list(tmp_path.iterdir())) == 3


def test_families_without_a_template_are_forgotten(monkeypatch):
    monkeypatch.setattr(forking, "_MOST_IDLE_FAMILIES", 3)
    reactor, (orders, descriptors) = Reactor(), socket.socketpair()
    forker = forking.Forker(reactor, orders, descriptors, lambda _: None)

    def find_all_unsafe(family, spec):
        family.safe_count = 0
        return forker._plain

    monkeypatch.setattr(forker, "_template_for", find_all_unsafe)
    monkeypatch.setattr(forker, "_fork", lambda *_: None)
    with descriptors:
        for number in range(10):
            forker.start(
                SimpleNamespace(preload=SimpleNamespace(family=number), config=Config()), []
            )
        reactor.close()

    assert [*forker._families, *forker._idle_families] == [7, 8, 9]


def test_the_runtimes_own_log_keeps_its_latest_lines(tmp_path):
    path = tmp_path / "runtime.log"
    with open(path, "ab", buffering=0) as stderr:
        stderr.write(b"old\n" * 2**24 + b"latest\n")
        limit_runtime_log(bytes(tmp_path))
        stderr.write(b"next\n")
        limit_runtime_log(bytes(tmp_path))

    text = path.read_text()
    assert len(text) < 2**21
    assert text.startswith("[Earlier lines were dropped.]\nold\n")
    assert text.endswith("old\nlatest\nnext\n")
