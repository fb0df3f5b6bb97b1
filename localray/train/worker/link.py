"""A worker's side of its conversation with the driver, which polls it without a pause."""

from __future__ import annotations

import itertools
import os
import threading
from collections import deque
from typing import Any

from localray.train.messages import Answer, Asked, Event, Question

_MOST_UNSENT = 2000  # Whoever posts more events than this waits for the driver.


class Link:
    def __init__(self) -> None:
        self._unsent: deque[Event] = deque()
        self._changed = threading.Condition()
        self._is_urgent = False
        self._deliveries = self._confirmed = 0
        self._ids = itertools.count()
        self._answers: dict[int, Answer | None] = {}  # None while its question is open.
        self._pid = os.getpid()
        self._closed_by: BaseException | None = None

    def post(self, event: Event) -> None:
        """Add to the next delivery. This wakes no thread, which is what makes it cheap."""
        self._check_open()
        self._unsent.append(event)
        if len(self._unsent) >= _MOST_UNSENT:
            self.flush(None)

    def send(self, event: Event) -> None:
        self._unsent.append(event)
        self.flush(0)

    def flush(self, timeout: float | None) -> None:
        """Deliver now, and wait at most so long until the driver has dealt with it."""
        with self._changed:
            delivery, self._is_urgent = self._deliveries + 1, True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._confirmed >= delivery or self._closed_by, timeout)

    def ask(self, question: Question, timeout: float | None = None) -> Any:
        """Ask the driver, and return its answer, or None if the time runs out."""
        self._check_open()
        with self._changed:
            self._answers[id := next(self._ids)] = None
            try:
                self.send(Asked(id, question))
                self._changed.wait_for(lambda: self._answers[id] or self._closed_by, timeout)
            finally:
                answer = self._answers.pop(id)
        self._check_open()
        if answer and answer.error:
            raise answer.error
        return answer.value if answer else None

    def on_answer(self, answer: Answer) -> None:
        with self._changed:
            if answer.id in self._answers:
                self._answers[answer.id] = answer
                self._changed.notify_all()

    def collect(self, timeout: float) -> list[Event]:
        """Return the events for a poll. The poll also confirms the previous delivery."""
        with self._changed:
            self._confirmed = self._deliveries
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_urgent, timeout)
            self._deliveries, self._is_urgent = self._deliveries + 1, False
            return [self._unsent.popleft() for _ in range(len(self._unsent))]

    def close(self, error: BaseException) -> None:
        """Raise the error in every thread that waits in the link, or that uses it from now on."""
        with self._changed:
            self._closed_by, self._is_urgent = error, True
            self._changed.notify_all()

    def _check_open(self) -> None:
        if self._closed_by:
            raise self._closed_by
        if os.getpid() != self._pid:  # Nobody polls a forked child, so it would wait for ever.
            raise RuntimeError(
                "A child process, such as a DataLoader's, cannot talk to the trainer. Make this "
                "call in the training function."
            )
