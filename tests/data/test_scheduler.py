"""The scheduler's decisions, under random orders of events and with no runtime."""

import random
from collections import deque

import pytest

from localray.data.blocks import BLOCK_SIZE
from localray.data.execution.scheduler import Scheduler
from localray.data.flow import Span, Transform, Work
from localray.data.planning import Stage

ROW_BYTES = BLOCK_SIZE // 8


def span_of(rows, origin=None):
    """The list of rows stands in for the ref."""
    return Span(rows, 0, len(rows), ROW_BYTES * len(rows), origin=origin)


def rows_in(spans):
    return [row for span in spans for row in span.ref[span.start : span.stop]]


def stage(window=4, min_rows=None, **fields):
    step = Transform("step", iter, min_rows=min_rows, whole_batches=bool(min_rows))
    return Stage(["step"], transforms=[step], window=window, **fields)


class World:
    """Each stage repeats every row `copies` times, in blocks of at most 8 rows."""

    def __init__(self, seed, stages, copies, reads, budget, by_origin=False):
        self.random = random.Random(seed)
        self.scheduler = Scheduler(stages, budget, keeps_all=False, by_origin=by_origin)
        self.copies = dict(zip(self.scheduler.lanes, copies, strict=True))
        self.work = deque(Work(iter, [span_of(rows)], key) for key, rows in enumerate(reads))
        self.unread, self.inputs, self.results, self.most_held = {}, [], [], 0

    def run(self):
        while not self.scheduler.is_finished:
            assert self.step(consume=True), "nothing can happen, and the flow has not finished"
        assert all(lane.held == 0 for lane in self.scheduler.lanes if lane.stage.limit is None)
        return self.results

    def step(self, consume):
        scheduler = self.scheduler
        self.unread = {call: left for call, left in self.unread.items() if not call.is_done}
        events = [(self.start, lane) for lane in scheduler.lanes if scheduler.may_start(lane)]
        events += [(self.read, call) for call in self.unread if scheduler.may_read(call)]
        events += [(self.consume, None)] if consume and scheduler.has_result else []
        if events:
            happen, subject = self.random.choice(events)
            happen(subject)
        self.most_held = max(self.most_held, sum(lane.held for lane in scheduler.lanes))
        assert all(lane.running <= lane.stage.window for lane in scheduler.lanes)
        return bool(events)

    def start(self, lane):
        if not (lane.before or self.work):
            return self.scheduler.end_work()
        scheduler = self.scheduler
        call = (
            scheduler.start_next(lane) if lane.before else scheduler.start_work(self.work.popleft())
        )
        self.inputs.append((lane, rows_in(call.inputs)))
        rows = [row for row in rows_in(call.inputs) for _ in range(self.copies[lane])]
        self.unread[call] = deque(rows[i : i + 8] for i in range(0, len(rows) or 1, 8))

    def read(self, call):
        if self.unread[call]:
            self.scheduler.on_output(call, span_of(self.unread[call].popleft(), call.origin))
        else:
            self.scheduler.on_done(call)

    def consume(self, _):
        self.results += rows_in([self.scheduler.take_result()])


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_every_row_comes_out_in_order_whatever_the_budget(first_seed):
    for seed in range(first_seed, first_seed + 100):
        pick = random.Random(seed).choice
        stages = [
            stage(
                pick([1, 2, 5]),
                pick([None, None, 1, 5, 30]) if position else None,
                limit=pick([None, None, None, 0, 7, 60]),
                split=pick([1, 1, 3]),
            )
            for position in range(pick([1, 2, 4]))
        ]
        copies = [pick([0, 1, 1, 1, 1, 3]) for _ in stages]
        reads = [[(read, n) for n in range(pick([0, 1, 8, 20]))] for read in range(pick([0, 1, 9]))]
        expected = [row for rows in reads for row in rows]
        for each, count in zip(stages, copies, strict=True):
            expected = [row for row in expected for _ in range(count)][: each.limit]
        by_origin = pick([False, True])
        world = World(seed, stages, copies, reads, pick([0, 3, 1000]) * BLOCK_SIZE, by_origin)

        assert world.run() == expected, seed

        for lane in world.scheduler.lanes:
            inputs = [rows for each, rows in world.inputs if each is lane]
            if by_origin:
                assert all(len({read for read, _ in rows}) <= 1 for rows in inputs), seed
            elif size := lane.stage.transforms[0].min_rows:
                assert all(len(rows) % size == 0 for rows in inputs[:-1]), seed


@pytest.mark.parametrize("seed", range(5))
def test_a_flow_that_expands_its_rows_stays_within_its_budget(seed):
    reads = [list(range(8))] * 6
    world = World(seed, [stage(8), stage(8), stage(8)], [10, 10, 1], reads, 12 * BLOCK_SIZE)

    while world.step(consume=False):
        pass
    assert len(world.run()) == 4800

    # Each lane may pass its share by the block that it reads last, and by one for a starved lane.
    assert world.most_held <= (12 + 2 * 3) * BLOCK_SIZE


def test_one_call_is_enough_for_a_small_limit():
    world = World(0, [stage(8, limit=5)], [1], [list(range(8))] * 100, 1000 * BLOCK_SIZE)

    assert world.run() == [0, 1, 2, 3, 4]
    assert len(world.inputs) == 1


def test_an_error_counts_only_once_the_rows_before_it_are_out():
    scheduler = Scheduler([stage()], 1000 * BLOCK_SIZE, keeps_all=False, by_origin=False)
    first, second = (scheduler.start_work(Work(iter)) for _ in range(2))

    scheduler.on_done(second, error := OSError())
    assert not scheduler.may_start(scheduler.lanes[0])
    scheduler.on_output(first, span_of([1]))
    scheduler.on_done(first)
    assert scheduler.failure() is None
    scheduler.take_result()

    assert scheduler.failure() is error
