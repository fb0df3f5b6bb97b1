"""Records each attempt of each call for the state API. On the reactor's thread."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

from localray.client.calls.task import WAITING, Task
from localray.client.context import Context
from localray.client.control import ControlClient
from localray.core.masking import Masker
from localray.protocol import history
from localray.protocol.messages import Done, TaskCount, TaskHistory
from localray.protocol.specs import TaskLabel, TaskRecord
from localray.protocol.values import CALLER_ENDED, INPUT_FAILED, Failure, for_tools

_BATCH = 4096
_DELAY = 1.0  # Seconds of history that a crash of this process can lose.
_LONGEST_MESSAGE = 4000


class History:
    def __init__(self, control: ControlClient, context: Context) -> None:
        self._counts_tasks = context.config.enable_metrics_collection
        self._masker = Masker(context.job.secrets.values()) if context.job.secrets else None
        self._control = control
        self._reactor = control.reactor
        self._ended: list[TaskRecord] = []
        self._failed: list[bytes] = []  # Those of them that failed in a worker.
        self._is_closed = False

    def on_done(self, task: Task, worker: bytes, done: Done) -> None:
        last = done.values[-1]  # A generator may have given the earlier ones before it failed.
        if type(last) is Failure:
            self.on_failed(task, worker, last, done)
        else:
            self.on_success(task, worker, done)

    def on_success(self, task: Task, worker: bytes, done: Done) -> None:
        if label := task.template.label:
            self._add(_success(task, label, worker, done))

    def has_room(self, task: Task) -> bool:
        """Whether a record could be added with no flush to arrange."""
        return not task.template.label or 0 < len(self._ended) < _BATCH

    def deferred_success(self, task: Task, worker: bytes, done: Done) -> Callable[[], object]:
        """A function that records the success, and runs no Python code."""
        label = task.template.label
        return partial(self._ended.extend, [_success(task, label, worker, done)] if label else [])

    def on_failed(
        self, task: Task, worker: bytes, failure: Failure, done: Done | None = None
    ) -> None:
        if record := _describe(task, "FAILED", worker):
            if failure.kind == INPUT_FAILED and isinstance(failure.cause, Failure):
                cause = failure.cause
                failure = Failure(
                    INPUT_FAILED, cause.message, None, {}, cause.exception or cause.kind
                )
            if self._masker:
                failure = for_tools(failure, self._masker)
            message = failure.message[-_LONGEST_MESSAGE:]
            record.failure = Failure(failure.kind, message, None, failure.facts, failure.exception)
            record.ended = time.time()
            if worker:
                self._failed.append(record.id)
            if done:
                record.started, record.seconds = done.started, done.seconds
                record.thread, record.exit_reason = done.thread, done.exit_reason
            self._add(record)

    def describe(self, unfinished: Iterable[Task]) -> TaskHistory:
        return self._pack([] if self._is_closed else _describe_unfinished(unfinished))

    def count(self, unfinished: Iterable[Task]) -> list[TaskCount]:
        keys = (
            (label.name, _status(task)[0], task.attempt > 0)
            for task in (() if self._is_closed else unfinished)
            if (label := task.template.label)
        )
        return _count(keys)

    def flush(self) -> None:
        records, self._ended = self._ended, []
        failed, self._failed = self._failed, []
        if records and not self._is_closed:
            counted = records if self._counts_tasks else ()
            counts = _count((each.label.name, each.state, each.attempt > 0) for each in counted)
            batch = self._pack(records)
            batch.failed, batch.counts = tuple(failed), tuple(counts)
            self._control.send(batch)

    def close(self, unfinished: Iterable[Task]) -> None:
        """The program is ending. Record the calls that it leaves behind, and nothing after."""
        failure, moment = Failure(CALLER_ENDED, "Its program ended before it did."), time.time()
        for record in _describe_unfinished(islice(unfinished, history.MOST_ABANDONED)):
            self._add(history.abandoned(record, failure, moment))
        self.flush()
        self._is_closed = True

    def _pack(self, records: list[TaskRecord]) -> TaskHistory:
        batch = history.pack(records)
        if masker := self._masker:
            batch.envs = {key: env and masker.json(env).decode() for key, env in batch.envs.items()}
        return batch

    def _add(self, record: TaskRecord) -> None:
        ended = self._ended
        if not ended:
            self._reactor.call_later(_DELAY, self.flush)
        ended.append(record)
        if len(ended) >= _BATCH:
            self.flush()


def _success(task: Task, label: TaskLabel, worker: bytes, done: Done) -> TaskRecord:
    parent, ended = task.parent.id if task.parent else b"", time.time()
    return TaskRecord(
        done.id,
        label,
        "FINISHED",
        task.attempt,
        parent,
        task.submitted,
        worker,
        ended,
        done.started,
        done.seconds,
        done.thread,
    )


def _describe_unfinished(tasks: Iterable[Task]) -> list[TaskRecord]:
    records = (_describe(task, *_status(task)) for task in tasks)
    return [record for record in records if record]


def _status(task: Task) -> tuple[str, bytes]:
    return ("PENDING_ARGS_AVAIL", b"") if task.state is WAITING else task.route.status(task)


def _count(keys: Iterable[tuple[str, str, bool]]) -> list[TaskCount]:
    return [TaskCount(*key, count) for key, count in Counter(keys).items()]


def _describe(task: Task, state: str, worker: bytes) -> TaskRecord | None:
    label, parent = task.template.label, task.parent.id if task.parent else b""
    if label is None:
        return None
    return TaskRecord(task.call.id, label, state, task.attempt, parent, task.submitted, worker)
