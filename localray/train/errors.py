"""The ways in which training fails. Stored runs name these classes."""

from __future__ import annotations

from typing import Any


class TrainingFailedError(RuntimeError):
    """`fit` has given up. The run's directory keeps what had been reported until then."""


class WorkerGroupError(TrainingFailedError):
    """A worker raised or died. `worker_failures` has each rank's error, the first cause first."""

    def __init__(self, error_message: str, worker_failures: dict[int, Exception]) -> None:
        super().__init__(f"Training failed due to worker errors:\n{error_message}")
        self._error_message = error_message
        self.worker_failures = worker_failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._error_message, self.worker_failures)


class ControllerError(TrainingFailedError):
    """Something failed outside the workers, such as a callback or the storage."""

    def __init__(self, controller_failure: Exception) -> None:
        cause = f"{type(controller_failure).__name__}: {controller_failure}"
        super().__init__(f"Training failed due to controller error:\n{cause}")
        self.controller_failure = controller_failure

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.controller_failure,)


class UnusableRunError(TrainingFailedError, ValueError):
    """A run cannot start as it is set up. Nothing has trained."""


def refuse_unsupported(name: str, value: object, remedy: str) -> None:
    if value:
        raise NotImplementedError(f"localray's Train does not support {name}. {remedy}")
