"""The actor of one rank. The function has a thread of its own, and the driver's calls others."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import localray
from localray.filesystems import outages
from localray.train import stacks
from localray.train.backend import BackendConfig
from localray.train.messages import (
    Answer,
    Assignment,
    Delivery,
    Failed,
    Flush,
    Flushed,
    Hurry,
    Order,
    Returned,
)
from localray.train.worker.failures import failure_of
from localray.train.worker.link import Link
from localray.train.worker.session import TrainSession
from localray.training import session as trials

# A poll waits this many seconds for something urgent. Polls are kept rare, because ranks that run
# in lock-step all stall whenever one of them answers a poll.
_POLL = 1.0


class Whereabouts(NamedTuple):
    node_id: str
    host: str
    pid: int
    gpus: list[str]


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class TrainWorker:
    session: TrainSession

    def __init__(self) -> None:
        self.link = Link()
        self._thread: int | None = None  # The one that trains, or that runs the backend's call.
        self._watch = stacks.Watch()

    def locate(self) -> Whereabouts:
        context = localray.get_runtime_context()
        gpus = context.get_accelerator_ids()["GPU"]
        return Whereabouts(context.get_node_id(), socket.gethostname(), os.getpid(), gpus)

    def assign(self, assignment: Assignment) -> bool:
        """Start the session, and return whether this worker may download checkpoints.

        If so, the driver has to remove the downloads afterwards.
        """
        os.environ.update(assignment.variables)
        self.session = TrainSession(assignment, self.link)
        trials.enter(self.session)
        return self.session.transfers.may_download

    def execute(self, call: Callable[[], Any]) -> Any:
        """Run a backend's call. Its error is returned as a `Failed`, and not raised."""
        self._thread = threading.get_ident()
        try:
            return call()
        except Exception as error:
            return failure_of(error)

    def execute_or_raise(self, call: Callable[[], Any]) -> Any:
        return call()

    def start(self, program: list[Any], config: BackendConfig, shards: dict[str, Any]) -> None:
        """Start the training function.

        The program comes as a ref in a list, so that the worker loads it, and a failure to do so
        counts as the function's.
        """
        outages.become_patient()

        def run() -> None:
            try:
                value = self.train(lambda: localray.get(program[0]), config, shards)
                is_sent = value is not None and self.session.context.get_world_rank() == 0
                passes = {name: shard.passes for name, shard in shards.items() if shard.is_split}
                outcome: Returned | Failed = Returned(_stored(value) if is_sent else None, passes)
            except BaseException as error:
                outcome = failure_of(error)
            # The process stays, with its sockets, so that its peers raise no errors of their own.
            self.link.send(outcome)

        threading.Thread(target=run, name="localray-train", daemon=True).start()

    def train(
        self, load: Callable[[], Program], config: BackendConfig, shards: dict[str, Any]
    ) -> Any:
        self._thread = threading.get_ident()
        self.session.shards = shards
        has_failed = True
        try:
            with config.train_func_context():
                function, arguments = load()
                try:
                    value = function(*arguments)
                except SystemExit as stop:
                    if stop.code:
                        raise
                    value = None
            has_failed = False
            return value
        finally:
            with contextlib.ExitStack() as steps:
                while self.session.on_end:
                    steps.callback(self.session.on_end.pop(0), has_failed)
                self.session.finish_uploads()

    def poll(self) -> Delivery:
        events = self.link.collect(_POLL)
        return Delivery(events, self._watch.sample(self._thread, self.session.reports))

    def obey(self, order: Order) -> None:
        match order:
            case Answer():
                self.link.on_answer(order)
            case Hurry(reports):
                self.session.hurry(reports)
            case Flush():
                self.link.send(Flushed())

    def stack(self) -> str:
        return stacks.describe(self._thread)


def _stored(value: Any) -> localray.ObjectRef[Any]:
    try:
        return localray.put([value])  # The list lets the value be a ref itself.
    except TypeError as error:
        raise TypeError(
            f"The training function returned a {type(value).__name__}, which cannot be sent to "
            f"the driver ({error.__cause__ or error}). Return something else, or nothing."
        ) from None
