"""Decides which calls of a flow start, and whose results are read. It does no I/O.

Each stage has a lane. Results leave a lane in the order of its calls, through an outbox from which
the next lane, or the consumer, takes them. A lane *holds* the bytes of its results from the moment
that they are read until the call that consumes them has ended, and has a share of the budget for
that. Past its share it starts no call and reads no result, and a task whose results are unread
soon pauses.

One exception keeps a flow from ever stopping: when the next lane has nothing to do, a lane may
start a call if it has none, and may read from its oldest call, whatever it holds.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from localray.data.blocks import BLOCK_SIZE, divide
from localray.data.flow import Span, Work
from localray.data.planning import Stage

UNREAD_BLOCKS = 2  # A task pauses when so many of its results are unread.
_OVERTAKING = 4  # How many windows of calls may finish while an earlier one is slow.


@dataclass(eq=False)
class Call:
    lane: Lane
    index: int
    make: Callable[..., Iterable[Any]] | None
    inputs: Sequence[Span]
    origin: Hashable
    outputs: list[Span] = field(default_factory=list)  # They wait for the earlier calls to end.
    produced: int = 0  # In bytes.
    is_done: bool = False
    error: BaseException | None = None


class Outbox:
    def __init__(self) -> None:
        self.spans: deque[Span] = deque()
        self.rows = self.nbytes = 0

    def put(self, span: Span, *, first: bool = False) -> None:
        (self.spans.appendleft if first else self.spans.append)(span)
        self.rows += span.rows
        self.nbytes += span.nbytes

    def take(self) -> Span:
        span = self.spans.popleft()
        self.rows -= span.rows
        self.nbytes -= span.nbytes
        return span


class Lane:
    def __init__(self, stage: Stage, share: float, before: Lane | None) -> None:
        self.stage = stage
        self.share = share
        self.before = before
        self.after: Lane | None = None
        self.calls: deque[Call] = deque()  # From the oldest that is unfinished.
        self.outbox = Outbox()
        self.running = self.started = 0
        self.rows_left = math.inf if stage.limit is None else stage.limit
        self.ramp = math.inf  # Ahead of a limit, few calls may be needed, so few start at first.
        self.is_closed = False  # Whether it will start no more calls.
        self.elsewhere = 0  # Bytes that it holds in its calls, and in those of the next lane.
        self.call_bytes: int | None = None  # The most that one call has put in the store unread.

    @property
    def held(self) -> int:
        return self.elsewhere + self.outbox.nbytes

    @property
    def is_finished(self) -> bool:
        return self.is_closed and not self.calls


class Scheduler:
    def __init__(
        self, stages: list[Stage], budget: float, *, keeps_all: bool, by_origin: bool
    ) -> None:
        """With `keeps_all`, the consumer keeps every result, so the last lane is not held back."""
        self.lanes: list[Lane] = []
        for stage in stages:
            before = self.lanes[-1] if self.lanes else None
            self.lanes.append(Lane(stage, budget / len(stages), before))
            if before:
                before.after = self.lanes[-1]
            if stage.limit is not None:
                for lane in self.lanes:
                    lane.ramp = 1
        self._first, self._last = self.lanes[0], self.lanes[-1]
        if keeps_all:
            self._last.share = math.inf
        self._by_origin = by_origin

    # Questions

    @property
    def is_finished(self) -> bool:
        return self._last.is_finished and not self._last.outbox.spans

    @property
    def has_result(self) -> bool:
        return bool(self._last.outbox.spans)

    def failure(self) -> BaseException | None:
        """The first error in the order of the rows, unless a limit may end the flow before it."""
        is_busy = False
        for lane in reversed(self.lanes):
            is_busy = is_busy or not self._is_starved(lane.after)
            may_not_matter = lane.ramp < math.inf or lane is self._last
            if lane.calls and lane.calls[0].error and not (is_busy and may_not_matter):
                return lane.calls[0].error
            is_busy = is_busy or bool(lane.calls)
        return None

    def may_start(self, lane: Lane) -> bool:
        if lane.is_closed or lane.running >= min(lane.stage.window, lane.ramp):
            return False
        if lane.before and not self._has_input(lane):
            return False
        if not lane.calls and self._is_starved(lane.after):
            return True
        is_wanted = not (self._has_input(lane.after) if lane.after else self.has_result)
        ahead = len(lane.calls) + (0 if is_wanted else len(lane.outbox.spans))
        if ahead >= lane.stage.window * (_OVERTAKING if is_wanted else 1):
            return False
        expected = BLOCK_SIZE if lane.call_bytes is None else lane.call_bytes
        return lane.held + (lane.running + 1) * expected <= lane.share

    def may_read(self, call: Call) -> bool:
        lane = call.lane
        return lane.held < lane.share or (call is lane.calls[0] and self._is_starved(lane.after))

    # Events

    def start_work(self, item: Work | Span) -> Call | None:
        """Returns None for a span that needs no task."""
        lane = self._first
        if isinstance(item, Work):
            return self._start(lane, item.make, item.spans, item.key)
        call = self._start(lane, None, [item], item.origin)
        if lane.stage.transforms:
            return call
        self.on_output(call, item)
        if not call.is_done:
            self.on_done(call)
        return None

    def end_work(self) -> None:
        self._first.is_closed = True
        self._close_drained()

    def start_next(self, lane: Lane) -> Call:
        assert lane.before
        inputs = self._take_input(lane, lane.before.outbox)
        lane.before.elsewhere += sum(span.nbytes for span in inputs)
        call = self._start(lane, None, inputs, inputs[0].origin)
        self._close_drained()
        return call

    def on_output(self, call: Call, span: Span) -> None:
        lane = call.lane
        call.produced += span.nbytes
        unread = min(call.produced, UNREAD_BLOCKS * span.nbytes)
        lane.call_bytes = max(lane.call_bytes or 0, unread)
        lane.elsewhere += span.nbytes
        call.outputs.append(span)
        self._advance(lane)

    def on_done(self, call: Call, error: BaseException | None = None) -> None:
        """A call that has failed stays in its lane, and so keeps later results from leaving."""
        lane = call.lane
        call.is_done, call.error = True, error
        lane.running -= 1
        lane.is_closed |= error is not None
        self._widen(lane)
        if lane.before:
            lane.before.elsewhere -= sum(span.nbytes for span in call.inputs)
        call.inputs = ()
        self._advance(lane)

    def on_stall(self) -> None:
        """Nothing has happened for a while, so a limit is not about to be reached."""
        for lane in self.lanes:
            self._widen(lane)

    def take_result(self) -> Span:
        return self._last.outbox.take()

    def _start(
        self,
        lane: Lane,
        make: Callable[..., Iterable[Any]] | None,
        inputs: Sequence[Span],
        origin: Hashable,
    ) -> Call:
        lane.calls.append(call := Call(lane, lane.started, make, inputs, origin))
        lane.started += 1
        lane.running += 1
        return call

    def _widen(self, lane: Lane) -> None:
        if lane.ramp < lane.stage.window:
            lane.ramp *= 2

    def _advance(self, lane: Lane) -> None:
        """Move the results that are next in order to the outbox."""
        while lane.calls:
            call = lane.calls[0]
            outputs, call.outputs = call.outputs, []
            for span in outputs:
                lane.elsewhere -= span.nbytes
                self._emit(lane, span)
                if not lane.rows_left:
                    self._abandon(lane)
                    break
            if not call.is_done or call.error or not lane.calls:
                break
            lane.calls.popleft()
        self._close_drained()

    def _emit(self, lane: Lane, span: Span) -> None:
        if span.rows > lane.rows_left:
            span = span.cut(0, int(lane.rows_left))
        lane.rows_left -= span.rows
        if lane.stage.split == 1 or span.note is not None:
            lane.outbox.put(span)
            return
        for bounds in divide(span.rows, lane.stage.split):
            lane.outbox.put(span.cut(*bounds))

    def _abandon(self, limited: Lane) -> None:
        """A limit has been reached, so nothing up to its lane is needed any more."""
        for lane in self.lanes[: self.lanes.index(limited) + 1]:
            for call in lane.calls:
                lane.elsewhere -= sum(span.nbytes for span in call.outputs)
                call.is_done = True
            lane.calls.clear()
            lane.running, lane.is_closed = 0, True
            if lane is not limited:
                lane.outbox, lane.elsewhere = Outbox(), 0

    def _close_drained(self) -> None:
        for lane in self.lanes:
            if lane.before and lane.before.is_finished and not lane.before.outbox.spans:
                lane.is_closed = True

    def _is_starved(self, lane: Lane | None) -> bool:
        """Whether a lane, or for None the consumer, has nothing to work on."""
        return not (lane.running or self._has_input(lane)) if lane else not self.has_result

    def _has_input(self, lane: Lane) -> bool:
        assert lane.before
        outbox, least = lane.before.outbox, lane.stage.transforms[0].min_rows
        if not outbox.spans:
            return False
        if not least or outbox.rows >= least or lane.before.is_finished:
            return True
        return self._by_origin and outbox.spans[0].origin != outbox.spans[-1].origin

    def _take_input(self, lane: Lane, outbox: Outbox) -> list[Span]:
        transform = lane.stage.transforms[0]
        least = transform.min_rows or 0
        spans = [outbox.take()]
        rows = spans[0].rows
        while rows < least and outbox.spans:
            if self._by_origin and outbox.spans[0].origin != spans[0].origin:
                break
            spans.append(outbox.take())
            rows += spans[-1].rows
        if transform.whole_batches and rows > least and (extra := rows % least):
            last = spans.pop()
            spans.append(last.cut(0, last.rows - extra))
            outbox.put(last.cut(last.rows - extra, last.rows), first=True)
        return spans
