"""The ways in which training fails. Stored runs name these classes."""

from __future__ import annotations

from typing import Any

from localray.train.preemption import PreemptionInfo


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


class PreemptionError(TrainingFailedError):
    """The job was given notice by SIGUSR1, or drains have used up `max_preemption_failures`.

    `drain_timed_out` says whether workers were still running when their node ended.
    """

    def __init__(self, preemption_info: PreemptionInfo, drain_timed_out: bool = False) -> None:
        cause = "SIGUSR1 gave notice of the job's end"
        if drain_timed_out:
            cause = "a node of its workers was drained"
        super().__init__(
            f"Training was interrupted, because {cause}. To go on from the latest checkpoint, "
            "call fit() again with the same name and storage_path."
        )
        self.preemption_info = preemption_info
        self.drain_timed_out = drain_timed_out

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.preemption_info, self.drain_timed_out)


class UnusableRunError(TrainingFailedError, ValueError):
    """A run cannot start as it is set up. Nothing has trained."""


def refuse_unsupported(name: str, value: object, remedy: str) -> None:
    if value:
        raise NotImplementedError(f"localray's Train does not support {name}. {remedy}")
