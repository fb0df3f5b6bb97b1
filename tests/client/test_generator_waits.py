"""What ends the wait of a generator, or of its reader."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

import localray as ray
from localray.client import current
from localray.client.calls.generator_items import GeneratorItems
from localray.exceptions import RaySystemError
from localray.protocol.messages import AskRoom
from localray.protocol.specs import CallOptions
from tests.support import PATIENCE, wait_for_exit, wait_until


@ray.remote
def stalled(gate):
    gate.pass_through()
    yield


@ray.remote(_generator_backpressure_num_objects=1)
def paused(gate):
    gate.arrive()
    yield from range(10)


async def read_async(stream):
    return [ref async for ref in stream]


def readers(pool, streams):
    """One that blocks and one that awaits, once both are waiting."""
    futures = [pool.submit(list, streams[0]), pool.submit(asyncio.run, read_async(streams[1]))]
    wait_until(lambda: len(current.client.waiting.in_progress) == 2, "both wait")
    return futures


def test_closing_a_stream_ends_the_loops_that_wait_for_it(runtime, gate):
    streams = [stalled.remote(gate)] * 2
    with ThreadPoolExecutor() as pool:
        futures = readers(pool, streams)
        streams[0].close()
        try:
            assert [future.result(PATIENCE) for future in futures] == [[], []]
        finally:
            gate.open()
    assert ray.get(streams[0].completed(), timeout=PATIENCE) is None


def test_a_retry_stops_the_paused_attempt_before_it():
    control = Mock(reactor=Mock(live_finalizers=0))
    items = GeneratorItems(control, Mock(), bytes(24), CallOptions(backpressure=1))
    items.on_ask(ask := AskRoom(b"caller", items.call, yielded=1))
    control.reply.assert_not_called()
    items.rewind()
    control.reply.assert_called_once_with(ask, 0)


@pytest.mark.init(num_cpus=3, include_dashboard=False)
def test_the_death_of_control_ends_readers_and_paused_generators(runtime, new_gate):
    gate, pause = new_gate(), new_gate()
    _unread = paused.remote(pause)
    (producer,) = pause.wait_for_arrivals()
    ancestors = [process.pid for process in psutil.Process(producer).parents()]
    control = ancestors[ancestors.index(os.getpid()) - 1]
    with ThreadPoolExecutor() as pool:
        futures = readers(pool, [stalled.remote(gate), stalled.remote(gate)])
        os.kill(control, signal.SIGKILL)
        for future in futures:
            (ref,) = future.result(PATIENCE)
            with pytest.raises((RaySystemError, ray.exceptions.LocalRayletDiedError)):
                ray.get(ref)
    wait_for_exit(producer)
