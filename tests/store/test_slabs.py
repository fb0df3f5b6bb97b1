"""Values of up to a few MiB are written and read without waiting for the daemon or control."""

import os
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import localray as ray
from localray.client import current
from localray.exceptions import GetTimeoutError, WorkerCrashedError
from localray.protocol.messages import MeasureNodes
from localray.store.allocator import PAGE
from localray.store.store import Reader, Store
from tests.support import PATIENCE, wait_until


def array(number, size=120_000):
    return np.arange(number, number + size // 8)


def stored_objects():
    (usage,) = current.client.control.ask(MeasureNodes())
    return usage.store.objects


def write_to_slab():
    """Put until this process has a slab with room to spare."""
    slabs = current.client.store._slabs

    def has_room():
        ray.put(array(0))
        return not slabs._is_low(500_000)

    wait_until(has_room, "the daemon has lent a slab")


def keep_slabs():
    from localray.client.objects import slabs

    slabs._KEPT_UNUSED = PATIENCE


@contextmanager
def control_and_daemon_suspended():
    (control,) = psutil.Process().children()
    processes = control, control.children()[0]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@ray.remote
class Stage:
    def prepare(self):
        keep_slabs()
        write_to_slab()

    def increment(self, values):
        return values + 1


def test_values_are_passed_on_while_the_daemon_and_control_stand_still(runtime, monkeypatch):
    monkeypatch.setattr("localray.client.objects.slabs._KEPT_UNUSED", PATIENCE)
    stage = Stage.remote()
    ray.get(stage.prepare.remote())
    write_to_slab()

    with control_and_daemon_suspended():
        twice = stage.increment.remote(stage.increment.remote(ray.put(array(5))))
        by_value = stage.increment.remote(array(7))
        results = ray.get([twice, by_value], timeout=PATIENCE)

    assert np.array_equal(results, [array(7), array(8)])


def test_a_timeout_holds_for_a_blob_that_a_slow_daemon_must_find(runtime):
    ref = ray.remote(array).remote(3)
    ray.wait([ref])

    with control_and_daemon_suspended(), pytest.raises(GetTimeoutError):
        ray.get(ref, timeout=0.1)

    assert np.array_equal(ray.get(ref), array(3))


def test_slabs_go_back_when_they_are_not_used(runtime):
    write_to_slab()

    wait_until(lambda: not current.client.store._slabs._open, "the slabs have been returned")


def test_the_result_of_an_attempt_that_died_before_its_reply_is_freed(runtime):
    class Fatal:
        def __reduce__(self):
            os._exit(1)

    @ray.remote(num_returns=2, max_retries=0)
    def write_and_die():
        write_to_slab()
        return array(1), Fatal()

    with pytest.raises(WorkerCrashedError):
        ray.get(write_and_die.remote())

    wait_until(lambda: not stored_objects(), "the store is empty")


@pytest.mark.init(object_store_memory=16 * 2**20)
def test_arrays_stay_the_same_while_their_neighbours_are_spilled_and_reused(runtime):
    make = ray.remote(array)
    refs = [make.remote(number) for number in range(400)]
    kept = {number: ray.get(refs[number]) for number in range(0, 400, 20)}

    for number, ref in enumerate(refs):
        assert np.array_equal(ray.get(ref), array(number))
        ray.put(array(-1))

    assert all(np.array_equal(values, array(number)) for number, values in kept.items())


def test_making_room_looks_at_as_few_blobs_in_a_large_store_as_in_a_small_one():
    class Disk:
        def spill(self, id, offset, size, done):
            spills.append(done)

    def blobs_examined(count):
        store, writer, examined = Store(count * PAGE, Disk()), Reader(), []
        would_fit = store._allocator.would_fit
        store._allocator.would_fit = lambda size, it: examined.extend(it) or would_fit(size, it)
        for number in range(count):
            store.allocate(writer, id := b"%d" % number, PAGE, lambda place: None)
            store.seal(id)
            store.unpin(writer, id)
        store.allocate(writer, b"one more", PAGE, lambda place: None)
        return len(examined)

    spills = []
    assert blobs_examined(10) == blobs_examined(5000) == 1
    assert len(spills) == 2


def test_a_freed_blob_loses_its_stamp_at_once_and_its_block_with_its_last_reader():
    erasures, reader = [], Reader()
    store = Store(64 * PAGE, None, lambda end, done: erasures.append((end, done)))
    slab = store.reserve(reader, 2 * PAGE)
    store.add_written(reader, slab.number, b"blob", 100)
    store.use(reader, 1, b"blob")

    store.free(b"blob")

    ((end, done),) = erasures
    done()
    assert end == slab.offset + 100 and b"blob" in store
    store.stop_using(reader, 1)
    assert b"blob" not in store
