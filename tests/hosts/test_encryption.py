"""What someone on the path between hosts can read, and can change."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import localray as ray
from localray.transport import discovery, tcp, tokens
from localray.util import state
from tests.hosts.relay import Relay
from tests.hosts.support import MIB, Counter, call, noise, on
from tests.support import PATIENCE

PLACES = ("argument", "result", "print", "error", "put", "blob", "actor", "name")


def secret(place):
    return f"the-secret-of-the-{place}"


def relay_from(host, lab, ip="127.0.0.1"):
    """Moves the test to the host, and opens a port there that leads to the head's."""
    host.enter()
    return closing(Relay(discovery.parse(lab.address), ip))


def send_secrets(host):
    there, said = call.options(**on(host)), secret
    counter = Counter.options(**on(host), name=f"{said('name')}-{host.name}").remote()
    large = said("put").encode() * 20_000

    assert ray.get(there.remote(len, said("argument"))) == len(said("argument"))
    assert ray.get(there.remote(str.lower, said("result").upper())) == said("result")
    assert ray.get(there.remote(lambda text: print(text.lower()), said("print").upper())) is None
    assert ray.get(there.remote(len, ray.put(large))) == len(large)
    blob = there.remote(lambda text: text.lower() * 20_000, said("blob").upper())
    assert ray.get(blob) == said("blob") * 20_000
    assert ray.get(counter.call.remote(len, said("actor"))) == len(said("actor"))
    with pytest.raises(ValueError, match=said("error")):
        ray.get(there.remote(lambda text: int(text.lower()), said("error").upper()))
    return counter


def test_a_relay_finds_no_plain_text(lab):
    head, other, laptop = lab.host("head"), lab.host("other"), lab.host("laptop")
    head.start()
    with relay_from(head, lab, head.ip) as of_node, relay_from(laptop, lab) as of_driver:
        other.start(f"--address={of_node.address}")
        ray.init(of_driver.address)
        counters = [send_secrets(host) for host in (head, other)]
        assert len(state.list_actors(of_driver.address)) == len(counters)
        ray.shutdown()

    assert of_driver.has_seen(b"streams") and sum(map(len, of_driver.flows)) > MIB
    assert len(of_node.flows) > 4
    # Even the names of messages, and the opening of the frames, are hidden.
    for text in (b"the-secret", b"THE-SECRET", b"JoinAs", b"Heartbeat", tokens.load()):
        assert not of_driver.has_seen(text) and not of_node.has_seen(text)
    assert all(flow.count(b"localray") == 1 for flow in of_driver.flows + of_node.flows if flow)


def test_tls_is_off_only_where_both_ends_say_so(lab, monkeypatch):
    head, other, laptop = lab.host("head"), lab.host("other"), lab.host("laptop")
    steps = head.start("--no-tls")
    assert f"localray start --address {lab.address} --no-tls" in steps
    for host in (head, other):
        assert "started with --no-tls" in host.run(*host.start_command(), status=1)
    assert other.is_clean()
    other.start("--no-tls")

    with relay_from(laptop, lab) as relay:
        with pytest.raises(ConnectionError, match=r"insists on TLS.* set LOCALRAY_TLS=0"):
            ray.init(relay.address)
        monkeypatch.setenv(tokens.TLS_VARIABLE, "of")
        with pytest.raises(ValueError, match="LOCALRAY_TLS must be 1, or 0"):
            ray.init(relay.address)
        monkeypatch.setenv(tokens.TLS_VARIABLE, "0")
        ray.init(relay.address)
        send_secrets(other)
        ray.shutdown()

    assert [place for place in PLACES if not relay.has_seen(secret(place).encode())] == []


def test_a_relay_that_alters_bytes_changes_no_result(lab, monkeypatch):
    head, laptop = lab.host("head"), lab.host("laptop")
    head.start()
    with relay_from(laptop, lab) as relay:
        with monkeypatch.context() as patch:
            patch.setenv(tokens.TLS_VARIABLE, "0")
            with pytest.raises(ConnectionError, match="The cluster uses TLS"):
                ray.init(relay.address)
        ray.init(relay.address)
        counter = Counter.options(max_task_retries=1).remote()
        pid, value = ray.get(counter.call.remote(os.getpid)), noise(1)

        for to_caller in (False, True):
            # Calls are tried again, and the actor lives on.
            for target in (call, counter.call):
                assert ray.get(target.remote(abs, -1)) == 1
                relay.alter_next(b"\x11w", to_caller=to_caller, longer_than=5000)
                assert ray.get(target.remote(bytes.upper, b"a" * 9000)) == b"A" * 9000
                assert relay.has_altered()
            assert ray.get(counter.call.remote(os.getpid)) == pid

            relay.alter_next(b"streams", to_caller=to_caller, longer_than=5000)
            assert np.array_equal(ray.get(ray.put(value)), value)
            assert relay.has_altered()

        relay.alter_next(b"control", to_caller=True)
        with pytest.raises(ray.exceptions.RaySystemError, match="changed on the way"):
            ray.nodes()
        ray.shutdown()


def test_a_new_caller_waits_out_an_actor_that_is_too_busy_to_shake_hands(impatient, lab, gate):
    _, other = lab.cluster("head", "other")
    ray.init()
    counter = Counter.options(**on(other)).remote()
    keep_busy = lambda actor: ray.get(actor.call.remote(gate.pass_through))  # noqa: E731
    busy = call.options(**on(other)).remote(keep_busy, counter)
    gate.wait_for_arrivals()

    counts = [counter.add.remote() for _ in range(3)]
    assert ray.wait(counts, timeout=tcp.GREETING_TIMEOUT + 0.5)[0] == []
    gate.open()

    assert ray.get([*counts, busy])[:3] == [1, 2, 3]


def test_a_runtime_on_one_host_loads_no_cryptography():
    script = """
import sys, localray as ray
loaded = lambda: {"ssl", "cryptography", "localray.transport.tls"} & set(sys.modules)
ray.init(num_cpus=1)
print(loaded() | ray.get(ray.remote(loaded).remote()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=PATIENCE) == b"set()\n"
