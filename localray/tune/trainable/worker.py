"""The actor in which a trial runs."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from localray.core.owners import is_in_shared_process
from localray.filesystems import outages
from localray.filesystems.location import Location
from localray.training import session
from localray.training.checkpoint import Checkpoint
from localray.training.errors import TuneError
from localray.training.shelf import Draft, Shelf
from localray.tune.trainable.base import Trainable
from localray.tune.trainable.meter import Meter
from localray.tune.trainable.runners import ClassRunner, Ending, FunctionRunner, Report

if TYPE_CHECKING:
    from localray.tune.config import SyncConfig
    from localray.tune.trainable.artifacts import ArtifactUploader


class Assignment(NamedTuple):
    """Driver to worker: the trial to run, and where it left off."""

    context: session.TuneContext
    config: dict[str, Any]
    home: Location  # The trial's directory in storage.
    checkpoint: Checkpoint | None
    totals: dict[str, float]  # What the checkpoint's result had counted.
    next_checkpoint_index: int
    checkpoint_series: str
    checkpoint_frequency: int
    chdir: bool
    log_files: tuple[str, str] | None  # For copies of stdout and stderr.
    unwinding_seconds: float  # For the `finally` blocks of a function that is stopped.
    restore_retries: int  # How often a class may fail to load its checkpoint.
    artifacts: SyncConfig | None  # Only if the trial's own files are to be uploaded.


class TrialWorker:
    """Serves one trial, or with `reuse_actors` one after another."""

    def __init__(self, trainable_name: str) -> None:
        self._name = trainable_name
        self._home = os.environ["TUNE_ORIG_WORKING_DIR"] = os.getcwd()
        self._has_failed = False
        self._uploader: ArtifactUploader | None = None
        self._runner: ClassRunner | FunctionRunner | None = None
        self._logs = contextlib.ExitStack()
        outages.become_patient()

    def begin(self, trainable: Any, assignment: Assignment) -> Report | Ending:
        """Set the trial up, and take its first step."""
        if is_in_shared_process():
            assignment = assignment._replace(chdir=False, log_files=None)
        self._assignment = _on_this_host(assignment)
        self._meter = Meter(assignment.context.trial_id, assignment.totals)
        self._uploader = _uploader_for(self._assignment)
        self._has_failed = False
        self._enter_directory()
        with self._running_user_code():
            self._runner = self._set_up(trainable)
        return self.step()

    def step(self) -> Report | Ending:
        assert self._runner
        started, steps = time.monotonic(), self._meter.steps
        with self._running_user_code():
            report = self._runner.step()
        if report is None:
            _flush()
            return Ending(self._meter.identity())
        if self._meter.steps == steps:  # A class's `train` has counted it, unless overridden.
            self._meter.add_step(report.metrics, time.monotonic() - started)
        report.metrics["checkpoint_dir_name"] = report.checkpoint and report.checkpoint.name
        if self._uploader:
            self._uploader.after_step(report.checkpoint is not None)
        return report

    def export(self, formats: list[str]) -> bool:
        assert isinstance(self._runner, ClassRunner)
        self._runner.instance.export_model(formats)
        return True

    def save(self) -> Draft:
        assert isinstance(self._runner, ClassRunner)
        return self._runner.save()

    def end(self, keep: bool) -> bool:
        """End the trial. With `keep`, return whether this process can take another."""
        try:
            if isinstance(self._runner, FunctionRunner):
                return self._runner.stop(self._assignment.unwinding_seconds) and keep
            if self._runner and not keep:
                self._runner.instance.stop()
            return keep
        finally:
            self._close()

    def __repr__(self) -> str:
        return self._name  # It labels what the trial prints.

    def _close(self) -> None:
        """The steps run from last to first, and each runs even if another has failed."""
        with contextlib.ExitStack() as steps:
            if self._uploader:
                steps.callback(self._uploader.upload)
            steps.callback(_flush)  # The process is about to be killed.
            steps.callback(self._logs.close)
            if current := session.current():
                while current.on_end:
                    steps.callback(current.on_end.pop(0), self._has_failed)

    def _enter_directory(self) -> None:
        home, directory = self._assignment.home, self._assignment.context.trial_dir
        if not home.is_remote and not home.appears():
            raise TuneError(
                f"The trial's directory {home} does not exist on {os.uname().nodename}. On a "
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
            self._restore(instance, assignment.checkpoint)
        instance._tune_meter = self._meter
        return ClassRunner(instance, shelf, assignment.checkpoint_frequency)

    def _restore(self, instance: Trainable, checkpoint: Checkpoint) -> None:
        for _ in range(self._assignment.restore_retries):
            try:
                return instance.restore(checkpoint)
            except Exception as error:
                print(f"Loading {checkpoint} again, after {error!r}.", file=sys.stderr)
        return instance.restore(checkpoint)

    def _reused_instance(self) -> Trainable | None:
        previous, self._runner = self._runner, None
        if not isinstance(previous, ClassRunner):
            return None
        if previous.instance.reset(self._assignment.config):
            return previous.instance
        previous.instance.stop()
        return None

    @contextlib.contextmanager
    def _running_user_code(self) -> Iterator[None]:
        """Note a failure, and explain one that comes of the trial's working directory."""
        try:
            yield
        except BaseException as error:
            self._has_failed = True
            if not isinstance(error, FileNotFoundError):
                raise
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
    from localray.training.storage_context import StorageContext

    staging = StorageContext.at(home.parent).make_staging_directory()
    os.makedirs(directory := f"{staging}/{home.name}", exist_ok=True)
    return assignment._replace(context=assignment.context._replace(trial_dir=directory))


def _uploader_for(assignment: Assignment) -> ArtifactUploader | None:
    if not assignment.artifacts:
        return None
    from localray.training.lock import LOCK_NAME
    from localray.tune.trainable.artifacts import ArtifactUploader

    directory = assignment.context.trial_dir
    if os.path.exists(f"{os.path.dirname(directory)}/{LOCK_NAME}"):
        return None  # The driver has locked this staging directory, and uploads all of it.
    return ArtifactUploader(directory, assignment.home, assignment.artifacts)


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
