"""Trainables for several test files. Each trial imports this, so it must not import pytest."""

import os
import tempfile
from pathlib import Path

from localray import tune


def report_with_checkpoint(metrics, content):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "state").write_text(str(content))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))


def content_of(checkpoint):
    with checkpoint.as_directory() as directory:
        return Path(directory, "state").read_text()


def count_up(config):
    """Takes `steps` steps, with a checkpoint each. Fails at step 3 while the file `trap` exists."""
    checkpoint = tune.get_checkpoint()
    start = int(content_of(checkpoint)) if checkpoint else 0
    for step in range(start + 1, config.get("steps", 4) + 1):
        if step == 3 and os.path.exists(config.get("trap", "")):
            raise ValueError("trapped")
        score = config.get("x", 1) * step
        report_with_checkpoint({"step": step, "start": start, "score": score}, step)


class Counter(tune.Trainable):
    def setup(self, config):
        self.count = self.start = 0

    def step(self):
        self.count += 1
        return {"count": self.count, "start": self.start, "seen_iteration": self.iteration}

    def save_checkpoint(self, checkpoint_dir):
        Path(checkpoint_dir, "state").write_text(str(self.count))

    def load_checkpoint(self, checkpoint):
        self.count = self.start = int(Path(checkpoint, "state").read_text())
