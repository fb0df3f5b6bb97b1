"""Tests of concurrent actors that cannot run on Ray, since they use what is localray's own."""

import asyncio
import errno

import pytest

import localray as ray
from localray.exceptions import RaySystemError
from localray.transport import network
from tests.in_workers.concurrency import Sync
from tests.support import PATIENCE

pytestmark = pytest.mark.usefixtures("runtime")


def test_a_call_that_waited_for_its_input_while_the_connection_failed_is_sent(gate, monkeypatch):
    def out_of_descriptors(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    @ray.remote
    def slow_input():
        gate.pass_through()
        return "late"

    argument = slow_input.remote()
    gate.wait_for_arrivals()
    actor = Sync.options(max_concurrency=2).remote()
    with monkeypatch.context() as patch:
        patch.setattr(network, "connect", out_of_descriptors)
        waiting = actor.echo.remote(argument)
        with pytest.raises(RaySystemError, match="Cannot reach the actor"):
            ray.get(actor.echo.remote("early"), timeout=PATIENCE)

    gate.open()

    assert ray.get(waiting, timeout=PATIENCE) == "late"


def test_a_class_chooses_its_event_loop(runtime):
    class Plain:
        async def library(self):
            return type(asyncio.get_running_loop()).__module__.partition(".")[0]

    class Fast(Plain):
        __event_loop__ = "uvloop"

    class Wrong(Plain):
        __event_loop__ = "trio"

    actors = [ray.remote(cls).remote() for cls in (Plain, Fast)]

    assert ray.get([actor.library.remote() for actor in actors]) == ["asyncio", "uvloop"]
    with pytest.raises(ValueError, match="must be 'asyncio' or 'uvloop', but is 'trio'"):
        ray.remote(Wrong).remote()
