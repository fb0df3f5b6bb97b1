"""The errors that localray raises, under Ray's names."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any

from localray.core import exception_state
from localray.core.ids import TaskID

__all__ = [
    "ActorAlreadyExistsError",
    "ActorDiedError",
    "ActorHandleNotFoundError",
    "ActorPlacementGroupRemoved",
    "ActorUnavailableError",
    "ActorUnschedulableError",
    "AsyncioActorExit",
    "AuthenticationError",
    "CrossLanguageError",
    "GetTimeoutError",
    "LocalRayletDiedError",
    "NodeDiedError",
    "ObjectFetchTimedOutError",
    "ObjectFreedError",
    "ObjectLostError",
    "ObjectReconstructionFailedError",
    "ObjectRefStreamEndOfStreamError",
    "ObjectStoreFullError",
    "OufOfBandObjectRefSerializationException",
    "OutOfDiskError",
    "OutOfMemoryError",
    "OwnerDiedError",
    "PendingCallsLimitExceeded",
    "PlasmaObjectNotAvailable",
    "RayActorError",
    "RayChannelError",
    "RayChannelTimeoutError",
    "RayError",
    "RaySystemError",
    "RayTaskError",
    "ReferenceCountingAssertionError",
    "RpcError",
    "RuntimeEnvSetupError",
    "TaskCancelledError",
    "TaskPlacementGroupRemoved",
    "TaskTimeoutError",
    "TaskUnschedulableError",
    "UnserializableException",
    "UserCodeException",
    "WorkerCrashedError",
]


class RayError(Exception):
    """The base of all errors here."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exception_state.rebuild, (type(self), self.args, vars(self))

    def to_bytes(self) -> bytes:
        """A pickle of the error, for `from_bytes`."""
        import cloudpickle

        return bytes(cloudpickle.dumps(self))

    @staticmethod
    def from_bytes(b: bytes) -> RayError:
        """The error that `to_bytes` was called on. As with any pickle, trust its source."""
        import pickle

        error: RayError = pickle.loads(b)
        return error


class _WithMessage(RayError):
    def __init__(self, message: object = "", *details: object) -> None:
        super().__init__(message, *details)
        self.message = message


class _WithErrorMessage(ValueError, RayError):
    def __init__(self, error_message: object = "", *details: object) -> None:
        super().__init__(error_message, *details)
        self.error_message = error_message


class RayTaskError(RayError):
    """A task or an actor method raised `cause`.

    What `get` raises is also an instance of the cause's class, with the cause's attributes. If
    that class would end the caller's loop or asyncio task in silence, as StopIteration would, it
    is a RuntimeError instead. But an actor may be an iterator, so a method's StopIteration and
    StopAsyncIteration keep their class.
    """

    # Set on the class so that they hide any read-only property of the cause's class.
    cause: BaseException = RayError()
    function_name: str = ""
    traceback_str: str = ""
    _summary: str = ""

    def __init__(
        self,
        function_name: str,
        traceback_str: str,
        cause: BaseException,
        proctitle: str | None = None,
        pid: int | None = None,
        ip: str | None = None,
        actor_repr: str | None = None,
        actor_id: str | None = None,
    ) -> None:
        super().__init__(function_name, traceback_str, cause)
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause
        self.pid = pid or os.getpid()
        self.ip = ip or "127.0.0.1"
        actor = f", actor_id={actor_id}, repr={actor_repr}" if actor_id else ""
        title = proctitle or f"ray::{function_name}()"
        self._summary = f"{title} (pid={self.pid}, ip={self.ip}{actor})"

    def as_instanceof_cause(self) -> RayTaskError:
        """This error as an instance of its cause's class too, where Python allows that."""
        cause = self.cause
        if self._would_mislead():
            return self._as_runtime_error()
        if isinstance(self, type(cause)):
            return self
        own = {name: vars(self)[name] for name in ("cause", "function_name", "traceback_str")}
        try:
            return exception_state.rebuild(
                _task_error_class(type(cause)),  # type: ignore[arg-type]
                exception_state.arguments(cause),
                {**vars(self), **exception_state.attributes(cause), **own},
            )
        except Exception:
            return self  # The class is final, or its instances have a native layout.

    def _would_mislead(self) -> bool:
        if ", actor_id=" in self._summary and isinstance(self.cause, _ENDS_OF_ITERATION):
            return False
        return _steers_control_flow(type(self.cause))

    def _as_runtime_error(self) -> RayTaskError:
        message = f"{self.function_name} raised {type(self.cause).__name__}."
        return exception_state.rebuild(_task_error_class(RuntimeError), (message,), vars(self))

    def __str__(self) -> str:
        frames = self.traceback_str.removeprefix("Traceback (most recent call last):\n")
        text = f"{self._summary}\n{frames.rstrip()}"
        if self._would_mislead():
            text += "\nTo handle this exception, catch RayTaskError and look at its `cause`."
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        is_dual = isinstance(self, (type(self.cause), RuntimeError))
        arguments = self.function_name, self.traceback_str, self.cause, self._summary, is_dual
        return _restore_task_error, arguments


_ENDS_OF_ITERATION = (StopIteration, StopAsyncIteration)


def _steers_control_flow(cls: type[BaseException]) -> bool:
    """Whether a loop or an asyncio task that meets it ends without a word."""
    names = ((base.__module__, base.__name__) for base in cls.__mro__)  # asyncio is slow to import.
    return issubclass(cls, _ENDS_OF_ITERATION) or ("asyncio.exceptions", "CancelledError") in names


@lru_cache(maxsize=256)
def _task_error_class(cause: type[BaseException]) -> type[RayTaskError]:
    name = f"RayTaskError({cause.__name__})"
    members: dict[str, Any] = {"__module__": __name__}
    if hasattr(cause, "derive"):
        # `except*` splits a group into new ones, which must not claim the whole's traceback.
        members["derive"] = lambda self, exceptions: self.cause.derive(exceptions)
    return type(name, (RayTaskError, cause), members)


def _restore_task_error(
    function_name: str, traceback_str: str, cause: BaseException, summary: str, is_dual: bool
) -> RayTaskError:
    error = RayTaskError(function_name, traceback_str, cause)
    error._summary = summary
    return error.as_instanceof_cause() if is_dual else error


class TaskCancelledError(RayError):
    """The task was cancelled."""

    def __init__(self, task_id: TaskID | None = None, error_message: str | None = None) -> None:
        subject = f"Task: {task_id.hex()}" if task_id else "This task or its dependency"
        super().__init__(f"{subject} was cancelled. {error_message or ''}".rstrip())
        self.task_id = task_id
        self.error_message = error_message


class TaskTimeoutError(RayError, TimeoutError):
    """The task ran for longer than its `timeout` option allows, and was ended."""


class WorkerCrashedError(RayError):
    """The process that ran the task died, and the task has no retries left."""


class NodeDiedError(_WithMessage):
    """The node that ran the task died, and the task has no retries left."""


class LocalRayletDiedError(RayError):
    """The node of the process that submitted the task has died."""


class TaskPlacementGroupRemoved(RayError):
    """The task's placement group was removed before the task could start."""


class ActorPlacementGroupRemoved(RayError):
    """The actor's placement group was removed before the actor could start."""


class RayActorError(RayError):
    """An actor could not finish a call."""

    def __init__(
        self,
        actor_id: str | None = None,
        error_msg: str = "The actor experienced an error before finishing this task.",
        actor_init_failed: bool = False,
        preempted: bool = False,
    ) -> None:
        super().__init__(error_msg)
        self.actor_id = actor_id
        self.error_msg = error_msg
        self.actor_init_failed = actor_init_failed
        self.preempted = preempted


class ActorDiedError(RayActorError):
    """The actor is dead for good. `cause` is its constructor's error, if that was the reason."""

    def __init__(self, cause: RayTaskError | None = None) -> None:
        message = "The actor died unexpectedly before finishing this task."
        if cause is not None:
            message = f"The actor died because of an error raised in its creation task, {cause}"
        super().__init__(error_msg=message, actor_init_failed=cause is not None)
        self.cause = cause


class ActorUnavailableError(RayActorError):
    """The actor is restarting. The call may or may not have run."""

    def __init__(self, error_message: str, actor_id: bytes | None) -> None:
        actor = actor_id.hex() if actor_id else None
        super().__init__(
            actor,
            f"The actor {actor} is unavailable: {error_message}\n"
            "The task may or may not have been executed on the actor. "
            "Set max_task_retries to have calls wait for the restart.",
        )


class ActorAlreadyExistsError(_WithErrorMessage):
    """Another actor has this name in this namespace."""


class ActorHandleNotFoundError(_WithErrorMessage):
    """The handle belongs to a runtime that this process is no longer connected to."""


class AsyncioActorExit(RayError):
    """What `exit_actor()` raises in an async actor."""


class PendingCallsLimitExceeded(RayError):
    """The handle already has `max_pending_calls` calls that are not finished."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` reached its timeout."""


class ObjectStoreFullError(RayError):
    """An object fits neither in the store nor on disk."""


class OutOfDiskError(ObjectStoreFullError):
    """The store is full, and so is the disk that it spills to."""


class OutOfMemoryError(_WithMessage):
    """The task was ended because its node ran out of memory."""


class ObjectLostError(RayError):
    """The object's value no longer exists."""

    def __init__(
        self, object_ref_hex: str, owner_address: bytes | None = None, call_site: str = ""
    ) -> None:
        super().__init__(f"Failed to retrieve object {object_ref_hex}.")
        self.object_ref_hex = object_ref_hex
        self.call_site = call_site


class OwnerDiedError(ObjectLostError):
    """The process that submitted the object's task died before the task finished."""


class ObjectReconstructionFailedError(ObjectLostError):
    """Every copy of the object is lost, and its task cannot be run again."""


class ObjectFetchTimedOutError(ObjectLostError):
    """A node is said to have the object, but has not handed it over."""


class RaySystemError(RayError):
    """The runtime itself failed or has gone, or a value could not be deserialized."""

    def __init__(self, client_exc: object, traceback_str: str | None = None) -> None:
        trace = f"\ntraceback: {traceback_str}" if traceback_str else ""
        super().__init__(f"System error: {client_exc}{trace}")
        self.client_exc = client_exc
        self.traceback_str = traceback_str


class AuthenticationError(RayError, ConnectionError):
    """The token for a cluster on another host is missing, unusable or wrong."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class RuntimeEnvSetupError(RayError):
    """No worker could be started in the task's or actor's runtime environment."""

    def __init__(self, error_message: str | None = None) -> None:
        super().__init__(f"Failed to set up runtime environment.\n{error_message or ''}".rstrip())
        self.error_message = error_message


class TaskUnschedulableError(RayError):
    """No node can ever run the task."""

    def __init__(self, error_message: str) -> None:
        super().__init__(f"The task is not schedulable: {error_message}")
        self.error_message = error_message


class ActorUnschedulableError(RayError):
    """No node can ever hold the actor."""

    def __init__(self, error_message: str) -> None:
        super().__init__(f"The actor is not schedulable: {error_message}")
        self.error_message = error_message


class UnserializableException(RayError):
    """A task raised an exception that cannot be rebuilt in this process."""

    def __init__(self, original_stack_trace: str) -> None:
        super().__init__(
            "Failed to deserialize exception. Give its class a __reduce__ method, or make it "
            f"importable here.\nOriginal exception:\n{original_stack_trace}"
        )
        self.original_stack_trace = original_stack_trace


# localray never raises those below. They are here for the programs that catch or raise them.


class UserCodeException(RayError):
    """A library's wrapper for an error in its user's code."""


class CrossLanguageError(RayError):
    """On Ray, a task in Java or C++ has failed."""


class ObjectFreedError(ObjectLostError):
    """On Ray, the object was freed by hand while refs to it remained."""


class ReferenceCountingAssertionError(ObjectLostError, AssertionError):
    """On Ray, the object was deleted by mistake."""


class PlasmaObjectNotAvailable(RayError):
    """On Ray, the store did not have the object in time."""


class ObjectRefStreamEndOfStreamError(RayError):
    """On Ray, a generator has no more refs."""


class OufOfBandObjectRefSerializationException(RayError):
    """On Ray, a ref was pickled by hand where that is forbidden. The misspelling is Ray's."""


class RpcError(_WithMessage):
    """On Ray, a request between two of its processes has failed."""

    def __init__(self, message: str, rpc_code: int | None = None) -> None:
        super().__init__(message)
        self.rpc_code = rpc_code


class RayChannelError(RaySystemError):
    """On Ray, a channel of a compiled graph has failed."""


class RayChannelTimeoutError(RayChannelError, TimeoutError):
    """On Ray, a channel of a compiled graph did not answer in time."""
