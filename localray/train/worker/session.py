"""What a training function can ask of Train."""

from __future__ import annotations

import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from localray import cloudpickle
from localray.core.text import suggestion
from localray.train.checkpoints import CheckpointUploadMode, ReportedCheckpoint
from localray.train.context import TrainContext
from localray.train.messages import (
    PREEMPTION,
    Assignment,
    ListCheckpoints,
    Meet,
    Part,
    Reported,
    Settle,
    Uploaded,
)
from localray.train.preemption import PreemptionInfo
from localray.train.worker.failures import failure_of
from localray.train.worker.link import Link
from localray.train.worker.transfers import Transfers
from localray.training import codec, runs
from localray.training.checkpoint import Checkpoint
from localray.training.checks import check_type
from localray.training.session import Session
from localray.training.shelf import checkpoint_name

# The first few reports after a pause wait until the driver has them, so that a crash cannot lose an
# epoch's metrics. Those of every step travel in batches, so that they cost the step nothing.
_PAUSE, _CONFIRMED_AFTER_A_PAUSE = 1.0, 3
_CONFIRMATION = 0.2  # Seconds. A driver that is busy is not waited for any longer.
_UPLOADS_AT_ONCE = 2  # In the background. A further `report` waits for one of them.

_NUMBERS_AND_TEXT = frozenset({bool, int, float, str, type(None)})


class _Options(NamedTuple):
    name: str | None = None
    mode: CheckpointUploadMode = CheckpointUploadMode.SYNC
    deletes: bool = False
    upload: Callable[[Checkpoint, str], Checkpoint] | None = None


_DEFAULTS = _Options()


class TrainSession(Session):
    """It is a Tune session too, so whatever reports from a trial can report from a worker."""

    def __init__(self, assignment: Assignment, link: Link) -> None:
        given = assignment
        context: Any = TrainContext(given.position, given.home, given.metadata, given.trial)
        super().__init__(context, given.checkpoint)
        self.on_report = self._report
        self.reports = 0
        self.shards: dict[str, Any] = {}
        self.meet: Callable[[str, Any], Any] = self._meet_at_the_driver
        self.transfers = Transfers(assignment, link)
        self._assignment = assignment
        self._link = link
        self._one_report = threading.Lock()  # The function may report from several threads.
        self._awaited = 0  # The number of reports that another rank waits for.
        self._reported_at, self._since_pause = -math.inf, 0
        self._uploader = ThreadPoolExecutor(1, "localray-upload")
        self._uploads: list[Future[None]] = []

    @property
    def checkpoint(self) -> Checkpoint | None:
        latest = self._first_checkpoint
        if self.reports:
            # A report without files does not wait for rank 0's checkpoint. Wait for it here, so
            # that all ranks get the same one.
            self._link.ask(Settle(self.reports, is_reading=True))
            if found := self._link.ask(ListCheckpoints(only_latest=True)):
                latest = found[-1].checkpoint
        return latest and self.transfers.within_reach(latest)

    @checkpoint.setter
    def checkpoint(self, checkpoint: Checkpoint | None) -> None:
        self._first_checkpoint = checkpoint

    def all_checkpoints(self, timeout: float | None) -> list[ReportedCheckpoint]:
        self._link.ask(Settle(self.reports, is_reading=True), timeout)
        return list(self._link.ask(ListCheckpoints(only_latest=False)))

    def shard(self, name: str | None, state: dict[str, Any] | None) -> Any:
        if not self.shards:
            return None
        if name is None and len(self.shards) == 1:
            (name,) = self.shards
        if name is None or name not in self.shards:
            raise KeyError(
                f"Dataset shard for {name!r} not found. The trainer's datasets are "
                f"{sorted(self.shards)}. {suggestion(name or '', self.shards)}".strip()
            )
        if state is not None:
            self.shards[name].resume_from(state)
        return self.shards[name]

    def preemption_info(self) -> PreemptionInfo | None:
        info: PreemptionInfo | None = self.meet(PREEMPTION, None)
        return info

    def _meet_at_the_driver(self, operation: str, value: Any) -> Any:
        is_first = self._assignment.position.world_rank == 0
        question = Meet(operation, cloudpickle.dumps(value) if is_first else None)
        return pickle.loads(self._link.ask(question))

    def hurry(self, reports: int) -> None:
        self._awaited = reports
        if self.reports >= reports:
            self._link.flush(0)

    def finish_uploads(self) -> None:
        self._uploader.shutdown()

    def report_with_options(
        self,
        metrics: Mapping[str, Any],
        checkpoint: Checkpoint | None,
        name: str | None,
        mode: CheckpointUploadMode,
        deletes: bool | None,
        upload: Callable[[Checkpoint, str], Checkpoint] | None,
    ) -> None:
        check_type("metrics", metrics, Mapping)
        mode = CheckpointUploadMode(mode)
        if checkpoint is not None:
            check_type("checkpoint", checkpoint, Checkpoint)
        if name is not None:
            runs.check_checkpoint_name(name)
        if deletes is None:
            deletes = mode.default_delete_local_checkpoint_after_upload()
        if mode is CheckpointUploadMode.NO_UPLOAD:
            deletes, upload = False, lambda checkpoint, _: checkpoint
        self._report(dict(metrics), checkpoint, _Options(name, mode, deletes, upload))

    def _report(
        self, metrics: dict[str, Any], checkpoint: Checkpoint | None, options: _Options = _DEFAULTS
    ) -> None:
        event = Reported(codec.encode(_without_tensors(metrics)), bool(checkpoint), options.name)
        with self._one_report:
            self._link.post(event)
            report = self.reports
            self.reports += 1
        if checkpoint is None:
            if self._follows_a_pause():
                self._link.flush(_CONFIRMATION)
            elif self.reports == self._awaited:
                self._link.flush(0)
            return
        self._link.flush(0)  # The others learn that this rank has arrived, and is only slow.
        if options.mode is CheckpointUploadMode.ASYNC:
            while len(self._uploads) >= _UPLOADS_AT_ONCE:
                self._uploads.pop(0).result()
            upload = self._uploader.submit(self._upload_behind, checkpoint, report, options)
            self._uploads.append(upload)
        else:
            self._upload(checkpoint, report, options)
            self._link.ask(Settle(report + 1))

    def _follows_a_pause(self) -> bool:
        now = time.monotonic()
        self._since_pause = 0 if now - self._reported_at >= _PAUSE else self._since_pause + 1
        self._reported_at = now
        return self._since_pause < _CONFIRMED_AFTER_A_PAUSE

    def _upload_behind(self, checkpoint: Checkpoint, report: int, options: _Options) -> None:
        try:
            self._upload(checkpoint, report, options)
        except BaseException as error:
            self._link.send(failure_of(error))

    def _upload(self, checkpoint: Checkpoint, report: int, options: _Options) -> None:
        part = None
        try:
            if options.upload is None:
                part = self.transfers.upload(checkpoint, report, options.name)
            else:
                name = options.name or checkpoint_name(report, self._assignment.series)
                stored = options.upload(checkpoint, name)
                check_type("The result of checkpoint_upload_fn", stored, Checkpoint)
                part = Part(stored, is_draft=False)
            holds_the_upload = f"{part.checkpoint.path}/".startswith(
                os.path.join(checkpoint.path, "")
            )
            if options.deletes and not holds_the_upload:
                checkpoint._location.remove()
        finally:
            self._link.send(Uploaded(report, part))


def _without_tensors(value: Any) -> Any:
    """Replace tensors with plain values, to keep their graphs and devices from the driver."""
    kind = type(value)
    if kind is dict:
        if _NUMBERS_AND_TEXT.issuperset(map(type, value.values())):
            return value
        return {key: _without_tensors(item) for key, item in value.items()}
    if isinstance(value, dict):  # Such as a defaultdict of running sums, or a model's output.
        return _without_tensors(dict(value))
    if kind is list or kind is tuple:
        return kind(map(_without_tensors, value))
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else value.tolist()
    return value
