"""The training programs. Train and torchrun run the same functions, on two ranks with gloo.

A function leaves its figures in a file, and its times are those of the host's monotonic clock.
torchrun starts this module as its script.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.workload import check

RANKS = 2
MARKER = "benchmark figures: "  # Tells the last line from all that Train prints.


class Rank:
    """What a function needs of its launcher. `api` is None under torchrun."""

    def __init__(self, api: str | None, directory: str, seconds: float) -> None:
        import torch

        self.directory, self.seconds = Path(directory), seconds
        self.number = torch.distributed.get_rank()
        self.train: Any = api and import_module(f"{api}.train")
        self.report = self.train.report if api else lambda metrics: None
        self.wrap = torch.nn.parallel.DistributedDataParallel
        if api:
            self.wrap = import_module(f"{api}.train.torch").prepare_model

    def leave(self, **figures: float) -> None:
        for name, figure in figures.items() if self.number == 0 else ():
            (self.directory / name).write_text(repr(figure))

    def repeat(self, action: Callable[[], object]) -> int:
        """Repeat for `seconds` or up to twice that. Returns how often, the same on each rank."""
        import torch

        start, done, is_over = time.monotonic(), 0, torch.zeros(1)
        while not is_over:
            for _ in range(count := max(done, 1)):
                action()
            done += count
            is_over += time.monotonic() - start > self.seconds
            torch.distributed.all_reduce(is_over)
        return done


class Line:
    """One weight, which a step moves half of the way to the mean of the ranks' targets, 1.5."""

    def __init__(self, rank: Rank, weight: float = 0) -> None:
        import torch

        self._layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(self._layer.weight, weight)
        self._model, self._target = rank.wrap(self._layer), rank.number + 1
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.25)

    def step(self) -> float:
        self._optimizer.zero_grad()
        ((self._model(self._layer.weight.new_ones(1)) - self._target) ** 2).sum().backward()
        self._optimizer.step()
        return float(self._layer.weight.item())


def one_step(rank: Rank) -> None:
    weight = Line(rank).step()
    rank.report({"weight": weight})
    rank.leave(weight=weight)


def reports(rank: Rank) -> None:
    """The driver's callback notes when the last report has reached it."""
    start = time.monotonic()
    count = rank.repeat(lambda: rank.report({"loss": 0.5})) + 1
    rank.leave(start=start, sent=count)
    rank.report({"loss": 0.5, "is_last": True})


def crash(rank: Rank) -> None:
    if checkpoint := rank.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            saved = float(Path(directory, "weight").read_text())
        rank.leave(weight=Line(rank, saved).step(), resumed=time.monotonic())
        return
    line = Line(rank)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "weight").write_text(repr(line.step()))
        checkpoint = rank.train.Checkpoint.from_directory(directory) if rank.number == 0 else None
        rank.report({}, checkpoint=checkpoint)
    rank.train.get_all_reported_checkpoints()  # It waits until the checkpoint counts.
    if rank.number == 1:
        (rank.directory / "died").write_text(repr(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    line.step()


def steps(rank: Rank) -> None:
    """A convolutional network learns to tell ten noisy patterns apart."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    patterns = torch.randn(10, 1, 28, 28)
    convolutions = [
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
    ]
    layers = nn.Sequential(*convolutions, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 10))
    model = rank.wrap(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    torch.manual_seed(1 + rank.number)

    def step() -> float:
        labels = torch.randint(10, (64,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(
            model(patterns[labels] + torch.randn(64, 1, 28, 28)), labels
        )
        loss.backward()
        optimizer.step()
        return float(loss.item())

    first, *_, last = (step() for _ in range(20))
    start = time.monotonic()
    count = rank.repeat(lambda: rank.report({"loss": step()}))
    rank.leave(rate=count / (time.monotonic() - start))
    weights = nn.utils.parameters_to_vector(layers.parameters()).detach()
    torch.distributed.broadcast(of_first_rank := weights.clone(), 0)
    check((last < first / 2, weights.equal(of_first_rank)), (True, True))


def read_figures(directory: str) -> dict[str, float]:
    return {
        path.name: float(path.read_text()) for path in Path(directory).iterdir() if path.is_file()
    }


def fit(api: str, function: Callable[[Rank], None], seconds: float = 0) -> dict[str, float]:
    """Run a function in a TorchTrainer with the default settings, and return its figures."""
    train = import_module(f"{api}.train")
    with tempfile.TemporaryDirectory() as directory:

        class Counter(train.UserCallback):  # type: ignore[name-defined]
            count = 0

            def after_report(self, run_context: Any, metrics: Any, checkpoint: Any) -> None:
                self.count += 1
                if metrics[0].get("is_last"):
                    Path(directory, "end").write_text(repr(time.monotonic()))
                    Path(directory, "received").write_text(repr(self.count))

        import_module(f"{api}.train.torch").TorchTrainer(
            lambda: function(Rank(api, directory, seconds)),
            scaling_config=train.ScalingConfig(num_workers=RANKS),
            run_config=train.RunConfig(
                storage_path=f"{directory}/runs",
                failure_config=train.FailureConfig(max_failures=int(function is crash)),
                callbacks=[Counter()] if function is reports else [],
            ),
        ).fit()
        return {"finished": time.monotonic(), **read_figures(directory)}


def fit_twice(api: str, init_options: dict[str, Any]) -> None:
    """In an interpreter of its own. The script's imports are not timed, here or for torchrun."""
    ray, _, _ = map(import_module, (api, "torch", f"{api}.train.torch"))
    start = time.monotonic()
    ray.init(**init_options)
    try:
        first, second = fit(api, one_step), fit(api, one_step)
    finally:
        ray.shutdown()
    check([first["weight"], second["weight"]], [0.75, 0.75])
    _show(first=first["finished"] - start, second=second["finished"] - first["finished"])


def torchrun(function: str, seconds: float) -> None:
    """In an interpreter of its own."""
    from torch.distributed import run

    with tempfile.TemporaryDirectory() as directory:
        options = f"--nproc-per-node={RANKS}", f"--log-dir={directory}/logs"
        start = time.monotonic()
        run.main([*options, "--module", __name__, function, directory, str(seconds)])
        _show(seconds=time.monotonic() - start, **read_figures(directory))


def _show(**figures: float) -> None:
    print(f"\n{MARKER}{json.dumps(figures)}")


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    globals()[sys.argv[1]](Rank(None, sys.argv[2], float(sys.argv[3])))
    torch.distributed.destroy_process_group()
