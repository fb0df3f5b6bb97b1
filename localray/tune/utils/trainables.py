"""Checks of a trainable, to make before an experiment depends on it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import localray
from localray.filesystems import files
from localray.tune.trainable.base import Trainable

_STEPS = 3

_Files = dict[str, bytes]  # A checkpoint by value, because the two processes may share no disk.


def validate_save_restore(
    trainable_cls: type[Trainable], config: dict[str, Any] | None = None, num_gpus: float = 0
) -> bool:
    """Train a class briefly, and have another process go on from a moved copy of its checkpoint.

    Returns True, or raises what the class raised.
    """
    in_own_process = localray.remote(num_cpus=0, num_gpus=num_gpus, max_calls=1, max_retries=0)
    saved = localray.get(in_own_process(_train_and_save).remote(trainable_cls, config))
    iteration = localray.get(
        in_own_process(_restore_and_train).remote(trainable_cls, config, saved)
    )
    if iteration != _STEPS + 1:
        raise AssertionError(
            f"{trainable_cls.__name__} was saved at iteration {_STEPS}, but its next "
            f"training_iteration was {iteration}."
        )
    return True


def diagnose_serialization(trainable: Any) -> bool | set[str]:
    """True if trials can be sent the trainable. Otherwise, the names of its parts that cannot."""
    is_serializable, failures = localray.util.inspect_serializability(trainable)
    return is_serializable or {(failure.path or ["trainable"])[-1] for failure in failures}


def _train_and_save(kind: type[Trainable], config: dict[str, Any] | None) -> _Files:
    trainable = kind(config)
    try:
        for _ in range(_STEPS):
            trainable.train()
        with files.scratch_directory() as directory:
            names = trainable.save(directory)._location.file_names()
            return {name: Path(directory, name).read_bytes() for name in names}
    finally:
        trainable.stop()


def _restore_and_train(kind: type[Trainable], config: dict[str, Any] | None, saved: _Files) -> Any:
    trainable = kind(config)
    try:
        with files.scratch_directory() as directory:
            for name, content in saved.items():
                Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
                Path(directory, name).write_bytes(content)
            trainable.restore(directory)
            return trainable.train()["training_iteration"]
    finally:
        trainable.stop()
