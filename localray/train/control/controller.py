"""The life of one gang, from the start of the training function. The gang has a single state.

    RUNNING ─▶ FINISHED       every rank has returned
       ╰─▶ FAILING ─▶ FAILED  one has raised or died, and the others have had their last word

A new gang gets a new controller, so nothing that the old one says can reach it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from localray.train import messages as m
from localray.train.control import blame
from localray.train.control.blame import name_ranks
from localray.train.control.rounds import Round, Rounds
from localray.train.errors import WorkerGroupError

State = Enum("State", "RUNNING FAILING FAILED FINISHED")

# After its first failure, a gang is kept for at most these many seconds, each for its own reason.
_WAIT_FOR_REPORTS = 1.0  # Ranks have yet to deliver, or to reach a checkpoint that is under way.
_WAIT_FOR_CAUSE = 5.0  # All errors so far are broken connections, so the cause is still to come.
_WAIT_FOR_UPLOAD = 30.0  # An upload is under way that would complete a checkpoint.
_HANG_FACTOR = 6  # A gang in which nothing moves is described after this many times the patience.
_SILENCE = 5.0  # Seconds without a delivery, after which a rank's last sample is out of date.
# A harmless wait, such as for a download, must not use up the explanation of a later hang.
_REPEAT_FACTOR = 4  # A wait is explained again once it is this many times as long as before.
_MOST_EXPLANATIONS = 100
_MATCHING = (
    "The files of each rank's n-th report form one checkpoint, and reports without files count "
    "too. If several ranks hand in files, have them all report equally often, or each checkpoint "
    "will hold only some ranks' files."
)


class Timing(NamedTuple):
    patience: float = 10.0  # Seconds after which a wait is explained. A report waits half of it.
    meeting_timeout: float = math.inf


class Tell(NamedTuple):
    rank: int
    order: m.Order


class Record(NamedTuple):
    """Add to the history."""

    rank: int
    report: int
    metrics: Any


class Close(NamedTuple):
    """Keep the round's checkpoint if it is whole, or discard its files, and tell the callbacks."""

    round: Round


class Explain(NamedTuple):
    text: str
    ranks: list[int]  # The stacks of these ranks are shown with the explanation.


class Dismiss(NamedTuple):
    """End the processes of ranks that have returned, so that whoever waits for them notices."""

    ranks: list[int]


Action = Tell | Record | Close | Explain | Dismiss


class _Waiter(NamedTuple):
    rank: int
    id: int
    since: float
    question: Any


class Controller:
    def __init__(self, size: int, timing: Timing) -> None:
        self.state = State.RUNNING
        self.return_value: Any = None
        self._timing = timing
        self._rounds = Rounds(size, timing.patience / 2)
        self._running = set(range(size))
        self._returned: set[int] = set()
        # It has the passes over each dataset of the ranks that have returned.
        self._passes: dict[int, Mapping[str, int]] = {}
        self._stillness = [m.Stillness()] * size
        self._sampled_at = [0.0] * size
        self._settling: list[_Waiter] = []
        self._excused: set[int] = set()  # No report waits for these until they have caught up.
        self._meeting: dict[int, _Waiter] = {}
        # For each situation, it has the length of the wait that was last explained.
        self._explained: dict[object, float] = {}
        self._dismissal = ""
        self._failures: dict[int, m.Failed] = {}
        self._failed_at = 0.0
        self._unflushed: set[int] = set()

    @property
    def is_over(self) -> bool:
        return self.state in (State.FAILED, State.FINISHED)

    @property
    def report_counts(self) -> list[int]:
        return self._rounds.counts[:]

    @property
    def error(self) -> WorkerGroupError:
        only_echoes = all(map(blame.is_echo, self._failures.values()))
        return blame.error_of(self._failures, self._dismissal if only_echoes else "")

    def on_event(self, rank: int, event: m.Event, now: float) -> list[Action]:
        """Call `advance` after the events of a delivery."""
        match event:
            case m.Reported():
                return [Record(rank, self._rounds.on_report(rank, event, now), event.metrics)]
            case m.Uploaded(report, part):
                late = self._rounds.on_upload(rank, report, part)
                return [Close(late)] if late else []
            case m.Asked(id, m.Settle(reports) as question):
                self._settling.append(_Waiter(rank, id, now, question))
                return [Tell(each, m.Hurry(reports)) for each in self._awaited(reports)]
            case m.Asked(id, m.Meet()) if rank in self._meeting:
                error = RuntimeError("Two threads of one rank are in ray.train.collective at once.")
                return [Tell(rank, m.Answer(id, error=error))]
            case m.Asked(id, m.Meet() as question):
                self._meeting[rank] = _Waiter(rank, id, now, question)
            case m.Flushed():
                self._unflushed.discard(rank)
            case m.Returned(value, passes) if rank in self._running:
                self._passes[rank] = passes
                self._running.remove(rank)
                self._returned.add(rank)
                self._rounds.on_return(rank)
                self.return_value = value if rank == 0 else self.return_value
            case m.Failed() if rank in self._running:
                return self._on_failure(rank, event, now)
        return []

    def on_stillness(self, rank: int, stillness: m.Stillness, now: float) -> None:
        self._stillness[rank], self._sampled_at[rank] = stillness, now

    def advance(self, now: float) -> list[Action]:
        actions: list[Action] = [*self._close_rounds(now), *self._release_reports(now)]
        if self.state is State.RUNNING:
            actions += [*self._hold_meeting(now), *self._explain_stillness(now)]
            actions += self._explain_open_checkpoint(now)
            if not self._running:
                self.state = State.FINISHED
                actions += self._explain_uneven_passes()
        elif self.state is State.FAILING and not self._awaits_last_words(now):
            self.state = State.FAILED
            actions += [Close(round) for round in self._rounds.abandon()]
        return actions

    def check_invariants(self) -> None:
        self._rounds.check_invariants()
        groups = self._running, self._returned, self._failures
        assert sorted(rank for group in groups for rank in group) == [*range(len(self._stillness))]
        assert bool(self._failures) == (self.state in (State.FAILING, State.FAILED))

    # Reports

    def _close_rounds(self, now: float) -> Iterator[Action]:
        for round in self._rounds.close_due(now, lambda rank: self._is_held_up(rank, now)):
            yield Close(round)
            if (lacking := self._rounds.lacking_givers(round)) and self._is_new("lacking"):
                yield Explain(
                    f"The checkpoint of report {round.index + 1} has no files of "
                    f"{name_ranks(lacking)}, which did not report that often. {_MATCHING}",
                    [],
                )

    def _is_held_up(self, rank: int, now: float) -> bool:
        """Whether a rank waits for the others, and so cannot be writing a checkpoint."""
        seconds, collective = self._stillness_of(rank, now)
        return rank in self._meeting or bool(collective and seconds >= self._timing.patience / 4)

    def _savers(self, ranks: list[int], now: float) -> list[int]:
        """Return those of the ranks that may be writing a part of a checkpoint."""
        givers = self._rounds.givers.intersection(ranks)
        return [rank for rank in sorted(givers) if not self._is_held_up(rank, now)]

    def _awaited(self, reports: int) -> list[int]:
        ignored = self._excused | self._rounds.absent | self._failures.keys()
        return [rank for rank in self._rounds.behind(reports) if rank not in ignored]

    def _release_reports(self, now: float) -> Iterator[Action]:
        counts = self._rounds.counts
        if self._excused:
            most = max(counts)
            self._excused = {rank for rank in self._excused if counts[rank] < most}
        for waiter in self._settling[:]:
            reports = waiter.question.reports
            if awaited := self._awaited(reports):
                if now - waiter.since < self._timing.patience / 2:
                    continue
                if waiter.question.is_reading and (savers := self._savers(awaited, now)):
                    waited = now - waiter.since
                    if self._is_new("reading", *savers, wait=waited):
                        yield Explain(
                            f"Rank {waiter.rank} has asked for the checkpoints up to its report "
                            f"{reports}, and has waited {waited:.0f} s for "
                            f"{self._name_laggards(savers)}.",
                            [waiter.rank, *savers],
                        )
                    continue
                self._excused.update(awaited)
                if self._is_new("report", waiter.rank, *awaited):
                    yield Explain(
                        f"Rank {waiter.rank} has waited {now - waiter.since:.0f} s at its report "
                        f"{reports} for {self._name_laggards(awaited)}, and now goes on. "
                        f"{_MATCHING}",
                        [waiter.rank, *awaited],
                    )
            # A rank does not train on from a checkpoint that a failed rank has left unfinished.
            is_doomed = any(counts[rank] < reports for rank in self._failures)
            if not is_doomed and not self._rounds.uploaders(reports):
                self._settling.remove(waiter)
                yield Tell(waiter.rank, m.Answer(waiter.id))

    def _explain_open_checkpoint(self, now: float) -> Iterator[Action]:
        """Explain why a checkpoint is still incomplete.

        With uploads in the background no rank waits for it, so nothing else would show the delay.
        """
        round = self._rounds.oldest_checkpoint
        if not round or self._settling or (waited := now - round.opened_at) < self._timing.patience:
            return
        awaited = self._awaited(round.index + 1)
        if awaited and self._is_new("report", min(round.parts), *awaited):
            yield Explain(
                f"The checkpoint of report {round.index + 1} does not count yet. It has waited "
                f"{waited:.0f} s for {self._name_laggards(awaited)}. {_MATCHING}",
                awaited,
            )

    def _name_laggards(self, ranks: list[int]) -> str:
        made = ", ".join(f"rank {rank} has made {self._rounds.counts[rank]}" for rank in ranks)
        return f"{name_ranks(ranks)} ({made})"

    # Meetings

    def _hold_meeting(self, now: float) -> Iterator[Action]:
        if not self._meeting:
            return
        first = next(iter(self._meeting.values()))
        operation, waited = first.question.operation, now - first.since
        missing = sorted(self._running.union(self._returned).difference(self._meeting))
        other = [each.rank for each in self._meeting.values() if each.question[0] != operation]
        place = f"{name_ranks(self._meeting.keys() - other).capitalize()} called {operation}()"
        if other:
            called = self._meeting[other[0]].question.operation
            yield from self._adjourn(RuntimeError(f"{place}, but {name_ranks(other)} {called}()."))
        elif not missing:
            yield from self._adjourn(None, self._meeting[0].question.value)
        elif gone := self._returned.intersection(missing):
            text = f"{place}, but {name_ranks(gone)} returned without calling it."
            yield from self._adjourn(RuntimeError(text))
        else:
            text = f"{place} {waited:.0f} s ago, and {name_ranks(missing)} has not."
            if waited >= self._timing.meeting_timeout:
                yield from self._adjourn(TimeoutError(text))
            elif waited >= self._timing.patience and self._is_new(operation, *missing, wait=waited):
                yield Explain(text, [*self._meeting, *missing])

    def _adjourn(self, error: Exception | None, value: Any = None) -> Iterator[Action]:
        while self._meeting:
            rank, waiter = self._meeting.popitem()
            yield Tell(rank, m.Answer(waiter.id, value, error))

    # Waits that only the stacks show

    def _stillness_of(self, rank: int, now: float) -> m.Stillness:
        """Return for how long a rank has been in one place.

        A rank that is stopped, or that never releases the GIL, sends no samples. Its silence then
        counts instead.
        """
        silence = now - self._sampled_at[rank]
        return self._stillness[rank] if silence < _SILENCE else m.Stillness(silence)

    def _explain_stillness(self, now: float) -> Iterator[Action]:
        patience = self._timing.patience
        stillness = {rank: self._stillness_of(rank, now) for rank in sorted(self._running)}
        stuck = {
            rank: each.collective
            for rank, each in stillness.items()
            if each.collective and each.seconds >= patience
        }
        if len(self._stillness) == 1 or not stillness:
            return
        if not stuck:
            seconds = min(each.seconds for each in stillness.values())
            if seconds >= _HANG_FACTOR * patience and self._is_new(
                "still", *stillness, wait=seconds
            ):
                yield Explain(f"No rank has moved or reported for {seconds:.0f} s.", [*stillness])
            return
        # Ranks cross the threshold one by one, so those that are about to do so count too.
        inside = {rank: each.collective for rank, each in stillness.items() if each.collective}
        seconds = max(stillness[rank].seconds for rank in stuck)
        if not self._is_new(*sorted(set(inside.values()), key=str), *self._returned, wait=seconds):
            return
        places = [
            f"{name_ranks(rank for rank in inside if inside[rank] == name)} in {name}"
            for name in dict.fromkeys(inside.values())
        ]
        text = f"A collective has not ended for {seconds:.0f} s, with {' and '.join(places)}."
        if outside := self._running.difference(inside):
            text += f" It waits for {name_ranks(outside)}."
        if self._returned:
            self._dismissal = (
                f"The training function had already returned on {name_ranks(self._returned)}. "
                "Every rank must take part in every collective, so give all as many steps."
            )
            text += f" {self._dismissal}"
        yield Explain(text, [*stillness])
        if self._returned:
            yield Dismiss(sorted(self._returned))

    def _explain_uneven_passes(self) -> Iterator[Action]:
        """Warn if the ranks have made different numbers of passes over a dataset.

        No rank waits for another's pass, so nothing else would show that rows were missed.
        """
        for name, first in self._passes[0].items():
            for rank, passes in sorted(self._passes.items()):
                if passes.get(name, first) != first:
                    yield Explain(
                        f"The passes over the dataset {name!r} number {first} on rank 0 and "
                        f"{passes[name]} on rank {rank}. It is split, so a rank's n-th pass has "
                        "only its share of the rows. Read it on all ranks alike, or give each the "
                        "whole of it by leaving it out of DataConfig(datasets_to_split=[...]).",
                        [],
                    )
                    break

    def _is_new(self, *situation: object, wait: float = 0.0) -> bool:
        if situation in self._explained:
            is_new = wait > _REPEAT_FACTOR * self._explained[situation]
        else:
            is_new = len(self._explained) < _MOST_EXPLANATIONS
        if is_new:
            self._explained[situation] = wait
        return is_new

    # Failure

    def _on_failure(self, rank: int, failure: m.Failed, now: float) -> list[Action]:
        self._running.remove(rank)
        self._failures[rank] = failure
        if self.state is not State.RUNNING:
            return []
        self.state, self._failed_at = State.FAILING, now
        self._unflushed = set(self._running)
        return [Tell(other, m.Flush()) for other in sorted(self._running)]

    def _awaits_last_words(self, now: float) -> bool:
        if not self._running:
            return False
        waited = now - self._failed_at
        # The ranks that have failed got this far, so checkpoints up to there can still be whole.
        reports = min(self._rounds.counts[rank] for rank in self._failures)
        is_catching_up = self._running & self._unflushed or self._awaited(reports)
        return bool(
            (waited < _WAIT_FOR_REPORTS and is_catching_up)
            or (waited < _WAIT_FOR_CAUSE and all(map(blame.is_echo, self._failures.values())))
            or (waited < _WAIT_FOR_UPLOAD and self._rounds.uploaders(reports) & self._running)
        )
