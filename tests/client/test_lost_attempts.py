"""What is kept for a result on its way, when the attempt that made it was given up."""

import pytest

import localray as ray
from localray.client import current
from localray.exceptions import ActorUnavailableError, ObjectReconstructionFailedError
from localray.protocol.messages import Recover
from localray.util.state import list_objects
from tests.support import wait_until


def test_an_actor_that_was_cut_off_leaves_nothing_of_the_result_that_it_makes_later(runtime, gate):
    @ray.remote
    class Maker:
        def make(self):
            gate.pass_through()
            return [ray.put(bytes(200_000))]

    maker, client = Maker.remote(), current.client
    ref = maker.make.remote()
    gate.wait_for_arrivals()
    (route,) = client.actors.watched.values()
    connection = route.channel()[0]
    connection.was_cut, connection.error = lambda: True, TimeoutError()
    client.reactor.call_soon(connection.close)
    with pytest.raises(ActorUnavailableError):
        ray.get(ref)
    ray.nodes()  # Control has heard of it.

    gate.open()
    ray.get(maker.__ray_ready__.remote())

    wait_until(lambda: not list_objects(), "the result is freed")


def test_a_blob_that_control_never_knew_was_lost_with_its_node(runtime):
    found = current.client.control.ask(Recover(b"blob", b"a dead node"))

    assert found.replacement.kind == ObjectReconstructionFailedError.__name__
