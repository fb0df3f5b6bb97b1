"""A driver on a host with no node, which can reach nothing but the head's port."""

import os

import numpy as np
import pytest

import localray as ray
from localray.util import placement_group, state
from tests.hosts.support import MIB, Counter, call, noise, on, preferably_on
from tests.support import wait_until


@pytest.fixture
def hosts(lab):
    head, other = lab.host("head"), lab.host("other")
    head.start(f"--object-store-memory={32 * MIB}")
    other.start()
    laptop = lab.host("laptop")
    if laptop.prefix:
        laptop.shun(other)
    laptop.enter()
    return head, other


def test_it_can_do_everything(lab, hosts, capfd):
    assert ray.init(f"ray://{lab.address}")["address"] == lab.address

    for host in hosts:
        there, counter = call.options(**on(host)), Counter.options(**on(host)).remote()
        assert ray.get([there.remote(abs, -n) for n in range(1000)]) == list(range(1000))
        assert ray.get([counter.add.remote() for _ in range(100)])[-1] == 100
        inline = [counter.call.remote(bytes.upper, b"a" * 90_000) for _ in range(200)]
        assert ray.get(inline) == [b"A" * 90_000] * 200
        for size in (1, 40):  # The second is more than the head's store holds.
            value = {"odd": np.arange(3, dtype="u1"), "large": noise(size), "none": np.empty(0)}
            back = ray.get(there.remote(dict, ray.put(value)))
            assert all(np.array_equal(back[key], value[key]) for key in value)
            assert not back["large"].flags.writeable
        with pytest.raises(ray.exceptions.ActorDiedError):
            ray.get(counter.call.remote(os._exit, 1))
        ray.get(there.remote(print, f"hello from {host.name}"))

    assert placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD").wait(30)
    assert len(state.list_nodes()) == 2
    del back, inline
    wait_until(lambda: not state.list_objects(), "the stores are empty")
    ray.shutdown()
    assert capfd.readouterr().out.count("hello from") == 2


def test_it_gets_its_own_copy_of_data_that_it_may_change(lab, hosts):
    ray.init(f"ray://{lab.address}")
    ref = ray.put((np.zeros(MIB), np.ma.zeros(MIB)))
    _, changed = held = ray.get(ref)  # The plain array keeps the fetched bytes in use.

    changed += 1

    assert (held[1].mean(), ray.get(ref)[1].mean()) == (1, 0)


def test_it_outlives_a_node(impatient, lab, hosts):
    ray.init(lab.address)
    stored = call.options(**preferably_on(hosts[1])).remote(noise, 2)
    ray.wait([stored], fetch_local=False)

    hosts[1].kill()

    assert np.array_equal(ray.get(stored), noise(2))


def test_it_is_told_when_the_cluster_ends(lab, hosts, gate):
    ray.init(lab.address)
    stored, ref = ray.put(noise(1)), call.options(**on(hosts[1])).remote(gate.pass_through)
    gate.wait_for_arrivals()

    hosts[0].localray("stop")

    for attempt in (lambda: ray.get(ref), lambda: ray.get(stored), lambda: ray.put(noise(1))):
        with pytest.raises(ray.exceptions.RayError, match=r"has ended|has died"):
            attempt()
