"""Short jobs go to a process in batches, and behave as if each had gone alone."""

import collections
import concurrent.futures
import ctypes
import dataclasses
import functools
import itertools
import operator
import os
import queue
import signal
import threading

import numpy as np
import pytest

import localray as ray
from localray.util import Executor
from localray.util.multiprocessing import Pool
from localray.util.pools import process
from localray.util.pools.batch_socket import PoolEnd, ProcessEnd
from tests.support import wait_until

COUNT, ODD_ONE = 1000, 700


def call_id(*_):
    return ray.get_runtime_context().get_task_id()


def outcomes(results):
    """Each value of an `imap`, or the class of its error."""
    while True:
        try:
            yield results.next(timeout=60)
        except StopIteration:
            return
        except Exception as error:
            yield type(error)


class Log:
    """The numbers that jobs have written, from any process."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def write(self, number):
        with open(self._path, "a") as file:
            file.write(f"{number}\n")

    def read(self):
        return sorted(map(int, self._path.read_text().split()))


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


@pytest.mark.parametrize(
    "run",
    [
        lambda pool, items: pool.map(call_id, items, 1),
        lambda pool, items: pool.map(functools.partial(call_id, 1), items, 1),
        lambda pool, items: pool.imap(call_id, (item for item in items)),
    ],
    ids=["function", "partial", "generator"],
)
def test_short_chunks_share_a_call(runtime, run):
    with Pool(2) as pool:
        calls = list(run(pool, range(COUNT)))

    assert len(calls) == COUNT
    assert len(set(calls)) < COUNT / 2


def test_results_that_refer_to_code_share_a_call_too(runtime):
    @dataclasses.dataclass
    class Row:
        call: str
        value: np.ndarray

    with Executor(2) as executor:
        rows = list(executor.map(lambda x: Row(call_id(), np.full(2, x)), range(COUNT)))

    assert {type(row) for row in rows} == {Row}
    assert [row.value[1] for row in rows] == list(range(COUNT))
    assert len({row.call for row in rows}) < COUNT / 2


def test_results_of_every_size_and_kind_keep_their_places(runtime):
    kinds = [
        (lambda n: n, lambda n: n),
        (lambda n: b"x" * 60_000 + b"%d" % n, lambda value: int(value[60_000:])),  # Fills a socket.
        (lambda n: np.full(20_000, n), lambda array: array[-1]),
        (ray.put, ray.get),
        (lambda n: lambda: n, lambda closure: closure()),
    ]
    makers = [make for make, _ in kinds]

    with Pool(2) as pool:
        results = pool.map(lambda n: makers[n // 20 % 5](n), range(300), 1)
        numbers = [kinds[n // 20 % 5][1](result) for n, result in enumerate(results)]

    assert numbers == list(range(300))


@pytest.mark.parametrize("keeps_the_gil", [False, True])
def test_a_slow_chunk_holds_up_none_of_its_batch(runtime, gate, log, keeps_the_gil):
    def work(number):
        log.write(number)
        if number == ODD_ONE:
            ctypes.PyDLL(None).sleep(600) if keeps_the_gil else gate.pass_through()
        return number

    with Pool(2) as pool:
        results = pool.imap_unordered(work, range(COUNT))
        pool.close()  # The idle process must stay for what is given back.
        others = sorted(results.next(timeout=60) for _ in range(COUNT - 1))
        if not keeps_the_gil:
            gate.open()
            assert list(results) == [ODD_ONE]
        wait_until(lambda: ODD_ONE in log.read(), "the slow chunk has started")

    assert others == [number for number in range(COUNT) if number != ODD_ONE]
    assert log.read() == list(range(COUNT))


class Unreadable:
    """Its instances can be pickled, but not unpickled."""

    def __reduce__(self):
        return int, ("x",)


def closure_over(value):
    return lambda: value


@pytest.mark.parametrize(
    ("odd_item", "error"),
    [
        (lambda: functools.partial(os._exit, 1), ray.exceptions.ActorDiedError),
        (lambda: functools.partial(operator.truediv, 1, 0), ZeroDivisionError),
        (lambda: threading.Lock, TypeError),
        (lambda: closure_over(threading.Lock()), TypeError),
        (threading.Lock, TypeError),
        (lambda: Unreadable, ValueError),
        (Unreadable, ValueError),
        (lambda: closure_over(Unreadable()), Exception),
    ],
    ids=[
        "death",
        "error",
        "result",
        "code",
        "argument",
        "unreadable-result",
        "unreadable",
        "unreadable-code",
    ],
)
def test_a_failure_costs_only_its_own_chunk_of_a_batch(runtime, log, odd_item, error):
    def work(item):
        if callable(item):
            return item()
        log.write(item)
        return item

    items = [*range(ODD_ONE), odd_item(), *range(ODD_ONE, COUNT)]
    with Pool(1) as pool:
        results = list(outcomes(pool.imap(work, items)))

    assert issubclass(results.pop(ODD_ONE), error)
    assert results == log.read() == list(range(COUNT))


def test_a_death_after_a_recall_costs_only_its_own_chunk(runtime, gate):
    with Pool(2) as pool:
        results = pool.imap_unordered(
            lambda number: gate.pass_through() if number == ODD_ONE else number, range(COUNT)
        )
        assert len({results.next(timeout=60) for _ in range(COUNT - 1)}) == COUNT - 1
        os.kill(gate.wait_for_arrivals()[0], signal.SIGKILL)

        assert list(outcomes(results)) == [ray.exceptions.ActorDiedError]


def test_maxtasksperchild_counts_the_chunks_of_a_batch(runtime):
    with Pool(1, maxtasksperchild=150) as pool:
        pids = pool.map(lambda _: os.getpid(), range(500), 1)

    assert list(collections.Counter(pids).values()) == [150, 150, 150, 50]


def test_each_chunk_of_a_batch_has_its_own_copies(runtime):
    def reused():
        item = [0]
        for item[0] in range(COUNT):
            yield item

    def grow(own, item):
        own.append(0)
        item.append(0)
        return len(own), len(item)

    with Pool(2) as pool:
        assert list(pool.imap(sum, reused())) == list(range(COUNT))
        assert set(pool.map(functools.partial(grow, []), [[]] * COUNT, 1)) == {(1, 1)}


def test_a_batch_does_not_wait_for_an_iterator_that_waits_for_results(runtime):
    items = queue.SimpleQueue()
    with Pool(2) as pool:
        results = pool.imap(abs, itertools.chain(range(COUNT), iter(items.get, None)))
        try:
            assert [results.next(timeout=60) for _ in range(COUNT)] == list(range(COUNT))
            for number in range(20):
                items.put(-number)
                assert results.next(timeout=60) == number
        finally:
            items.put(None)


def test_imap_draws_a_bounded_number_of_items_ahead(runtime, gate):
    numbers = itertools.count()
    with Pool(1) as pool:
        results = pool.imap(lambda n: gate.pass_through() if n == ODD_ONE else n, numbers)
        assert [results.next(timeout=60) for _ in range(ODD_ONE)] == list(range(ODD_ONE))
        gate.wait_for_arrivals()

        assert next(numbers) <= ODD_ONE + 2 * 128 + 1


def test_a_cancel_reaches_the_calls_that_a_batch_gives_back(runtime, gate, log):
    def work(number):
        log.write(number)
        if number == ODD_ONE:
            gate.pass_through()
        return number

    with Executor(1) as executor:
        results = executor.map(work, range(COUNT))
        gate.wait_for_arrivals()
        assert list(itertools.islice(results, ODD_ONE)) == list(range(ODD_ONE))
        executor.shutdown(wait=False, cancel_futures=True)
        gate.open()

    assert log.read() == list(range(ODD_ONE + 1))
    assert next(results) == ODD_ONE
    with pytest.raises(concurrent.futures.CancelledError):
        next(results)


def test_a_process_that_cannot_reach_the_socket_gets_one_chunk_at_a_time(runtime):
    def as_if_on_another_host():
        process.ProcessEnd = lambda address, token: ProcessEnd(f"{address}-absent", token)

    with Pool(1, as_if_on_another_host) as pool:
        assert len(set(pool.map(call_id, range(50), 1))) == 50


def test_a_failing_callback_is_logged_and_stops_nothing(runtime, caplog):
    with Pool(1) as pool:
        assert pool.map_async(abs, [-1], callback=int).get() == [1]
        assert pool.apply(abs, (-2,)) == 2

    assert "TypeError" in caplog.text


def open_socket(token=None):
    ends = []
    pool_end = PoolEnd.open(lambda at, secret: not ends.append(ProcessEnd(at, token or secret)))
    return pool_end, ends[0]


def test_reports_outlive_a_process_that_left_a_recall_unread():
    pool_end, process_end = open_socket()
    assert process_end.report(b"first")
    assert not process_end.is_recalled()
    pool_end.recall()
    assert process_end.report(b"second")
    del process_end

    assert pool_end.read_reports() == [b"first", b"second"]
    pool_end.close()


def test_a_connection_without_the_secret_is_refused():
    assert open_socket(token=b"0" * 16)[0] is None
