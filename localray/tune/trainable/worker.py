"""The actor in which a trial runs."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import localray
from localray.core.owners import is_in_shared_process
from localray.tune.checkpoint import Checkpoint
from localray.tune.errors import TuneError
from localray.tune.storage import outages
from localray.tune.storage.location import Location
from localray.tune.trainable import session
from localray.tune.trainable.base import Trainable
from localray.tune.trainable.runners import ClassRunner, FunctionRunner, Report
from localray.tune.trainable.shelf import Draft, Shelf

# The keys of a result that go on counting from a checkpoint.
TOTALS = ("training_iteration", "time_total_s", "timesteps_total", "episodes_total")


class Assignment(NamedTuple):
    """Driver to worker: the trial to run, and where it left off."""

    context: session.TuneContext
    config: dict[str, Any]
    home: Location  # The trial's directory in storage.
    checkpoint: Checkpoint | None
    totals: dict[str, float]  # Those of `TOTALS` that the checkpoint's result had.
    next_checkpoint_index: int
    checkpoint_series: str
    checkpoint_frequency: int
    chdir: bool
    log_files: tuple[str, str] | None  # For copies of stdout and stderr.


class TrialWorker:
    """Serves one trial, or with `reuse_actors` one after another."""

    def __init__(self, trainable_name: str) -> None:
        self._name = trainable_name
        self._home = os.environ["TUNE_ORIG_WORKING_DIR"] = os.getcwd()
        self._host = {
            "pid": os.getpid(),
            "hostname": os.uname().nodename,
            "node_ip": localray.util.get_node_ip_address(),
        }
        self._runner: ClassRunner | FunctionRunner | None = None
        self._logs = contextlib.ExitStack()
        outages.become_patient()

    def begin(self, trainable: Any, assignment: Assignment) -> Report | None:
        """Set the trial up, and take its first step."""
        if is_in_shared_process():
            assignment = assignment._replace(chdir=False, log_files=None)
        self._assignment = _on_this_host(assignment)
        self._steps, self._seconds = 0, 0.0
        self._counts: Counter[str] = Counter()
        self._enter_directory()
        with self._explaining_missing_files():
            self._runner = self._set_up(trainable)
        return self.step()

    def step(self) -> Report | None:
        """The next result, or None if the trial has ended without another."""
        assert self._runner
        started = time.monotonic()
        with self._explaining_missing_files():
            report = self._runner.step()
        if report is None:
            _flush()
        else:
            self._complete(report, time.monotonic() - started)
        return report

    def save(self) -> Draft:
        assert isinstance(self._runner, ClassRunner)
        return self._runner.save()

    def end(self, keep: bool) -> bool:
        """End the trial. With `keep`, return whether this process can take another."""
        try:
            if isinstance(self._runner, FunctionRunner):
                return self._runner.stop() and keep
            if self._runner and not keep:
                self._runner.instance.stop()
            return keep
        finally:
            self._logs.close()
            _flush()  # The process is about to be killed.

    def __repr__(self) -> str:
        return self._name  # It labels what the trial prints.

    def _enter_directory(self) -> None:
        home, directory = self._assignment.home, self._assignment.context.trial_dir
        if not home.is_remote and not home.appears():
            raise TuneError(
                f"The trial's directory {home} does not exist on {self._host['hostname']}. On a "
                "cluster, storage_path must be a directory that all nodes share, or a URI."
            )
        if self._assignment.chdir:
            os.chdir(directory)
        for stream, name in zip(
            ("stdout", "stderr"), self._assignment.log_files or (), strict=False
        ):
            self._logs.enter_context(_copying(stream, os.path.join(directory, name)))

    def _set_up(self, trainable: Any) -> ClassRunner | FunctionRunner:
        assignment = self._assignment
        shelf = Shelf(
            assignment.home, assignment.next_checkpoint_index, assignment.checkpoint_series
        )
        current = session.enter(session.Session(assignment.context, assignment.checkpoint))
        if not isinstance(trainable, type):
            return FunctionRunner(trainable, assignment.config, current, shelf)
        instance = self._reused_instance() or trainable(assignment.config)
        if assignment.checkpoint:
            instance.restore(assignment.checkpoint)
        return ClassRunner(instance, shelf, assignment.checkpoint_frequency)

    def _reused_instance(self) -> Trainable | None:
        previous, self._runner = self._runner, None
        if not isinstance(previous, ClassRunner):
            return None
        if previous.instance.reset(self._assignment.config):
            return previous.instance
        previous.instance.stop()
        return None

    def _complete(self, report: Report, seconds: float) -> None:
        """Add the keys that every result has. The trial's own values win where that is safe."""
        self._steps += 1
        self._seconds += seconds
        assignment, metrics = self._assignment, report.metrics
        before = assignment.totals
        metrics.setdefault("timestamp", int(time.time()))
        metrics["checkpoint_dir_name"] = report.checkpoint and report.checkpoint.name
        metrics.setdefault("done", False)
        metrics.setdefault("training_iteration", before.get("training_iteration", 0) + self._steps)
        metrics["trial_id"] = assignment.context.trial_id
        metrics["date"] = time.strftime("%Y-%m-%d_%H-%M-%S")
        metrics.setdefault("time_this_iter_s", seconds)
        metrics.setdefault("time_total_s", before.get("time_total_s", 0) + self._seconds)
        metrics.update(self._host)
        metrics["time_since_restore"] = self._seconds
        metrics["iterations_since_restore"] = self._steps
        for unit in ("timesteps", "episodes"):
            if (count := metrics.get(f"{unit}_this_iter")) is not None:
                self._counts[unit] += count
            if unit in self._counts:
                total = f"{unit}_total"
                metrics.setdefault(total, before.get(total, 0) + self._counts[unit])
        if "timesteps" in self._counts:
            metrics["timesteps_since_restore"] = self._counts["timesteps"]

    @contextlib.contextmanager
    def _explaining_missing_files(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            name = error.filename or str(error)
            if not self._assignment.chdir or os.path.isabs(str(name)):
                raise
            raise FileNotFoundError(
                f"{error}\nA trial runs in its own directory, so a relative path is not looked up "
                f"in {self._home}. Use an absolute path, or set RAY_CHDIR_TO_TRIAL_DIR=0."
            ) from error


def _on_this_host(assignment: Assignment) -> Assignment:
    """For remote storage a trial runs in the driver's staging directory, which other hosts lack."""
    home = assignment.home
    if not home.is_remote or os.path.isdir(assignment.context.trial_dir):
        return assignment
    from localray.tune.storage.context import StorageContext

    staging = StorageContext.at(home.parent).make_staging_directory()
    os.makedirs(directory := f"{staging}/{home.name}", exist_ok=True)
    return assignment._replace(context=assignment.context._replace(trial_dir=directory))


class _Tee:
    def __init__(self, stream: TextIO, copy: TextIO) -> None:
        self._stream, self._copy = stream, copy

    def write(self, text: str) -> int:
        if not self._copy.closed:  # A logging handler may outlive the trial.
            self._copy.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _copying(stream: str, path: str) -> Iterator[None]:
    original = getattr(sys, stream)
    with open(path, "a", buffering=1) as copy:
        setattr(sys, stream, _Tee(original, copy))
        try:
            yield
        finally:
            setattr(sys, stream, original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
