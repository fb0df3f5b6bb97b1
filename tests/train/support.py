"""Training functions' small chores. Workers import this, so it imports little."""

import json
import tempfile
from pathlib import Path

from localray import train


def rank():
    return train.get_context().get_world_rank()


def report(metrics, files=None, **options):
    """Report, with a checkpoint that has each of `files` as JSON."""
    if not files:
        train.report(metrics)
        return
    with tempfile.TemporaryDirectory() as directory:
        for name, value in files.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_text(json.dumps(value))
        train.report(metrics, train.Checkpoint.from_directory(directory), **options)


def content(checkpoint):
    with checkpoint.as_directory() as directory:
        files = [path for path in Path(directory).rglob("*") if path.is_file()]
        return {str(path.relative_to(directory)): json.loads(path.read_text()) for path in files}


def first_epoch():
    checkpoint = train.get_checkpoint()
    return content(checkpoint)["epoch"] + 1 if checkpoint else 0


def report_epoch(epoch, **metrics):
    """As most programs do it: every rank reports, and rank 0 has the checkpoint."""
    report({"epoch": epoch, **metrics}, {"epoch": epoch} if rank() == 0 else None)


class Recorder(train.UserCallback):
    def __init__(self):
        self.rounds, self.contents, self.failures = [], [], []

    def after_report(self, run_context, metrics, checkpoint):
        self.rounds.append(metrics)
        self.contents.append(checkpoint and content(checkpoint))

    def after_exception(self, run_context, worker_exceptions):
        self.failures.append(worker_exceptions)
