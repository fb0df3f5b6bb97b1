"""Turns a failure back into the exception that the user sees."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

from localray import exceptions as ex
from localray.core.ids import ACTOR_ID_SIZE, TaskID
from localray.protocol import addresses
from localray.protocol.specs import Endpoint
from localray.protocol.values import INPUT_FAILED, Failure, Payload

Unpack = Callable[[Payload], Any]


def cancelled(task: bytes, while_running: str = "") -> Failure:
    """With the name of a method that had started, the error is that method's own, as on Ray."""
    return Failure("TaskCancelledError", "", facts={"task": task, "function_name": while_running})


def timed_out(name: str, timeout: float, explanation: str) -> Failure:
    message = f"{name} ran for longer than its timeout={timeout:g} seconds. {explanation}"
    return Failure("TaskTimeoutError", message.rstrip(), facts={"function_name": name})


def input_failed(name: str, failure: Failure) -> Failure:
    """Down a chain of tasks, each names the first failure, so that errors do not grow."""
    origin = failure.cause if failure.kind == INPUT_FAILED else failure
    return Failure(INPUT_FAILED, "", origin, {"function_name": name})


def unreachable(endpoint: Endpoint, error: OSError | None) -> str:
    return (
        f"This process cannot reach the node at {addresses.address(endpoint.ip, endpoint.port)} "
        f"({error}), though the head can. Every host must be able to connect to every node's "
        "port: check --node-ip-address and the firewalls."
    )


def build(failure: Failure, unpack: Unpack | None = None) -> ex.RayError:
    kind, message, facts = failure.kind, failure.message, failure.facts
    origin = build(failure.cause, unpack) if isinstance(failure.cause, Failure) else None
    actor = facts.get("actor")
    error: ex.RayError

    if kind == INPUT_FAILED:
        assert origin
        trace = (
            "  At least one of the input arguments for this task could not be computed:\n"
            f"{ex.__name__}.{type(origin).__name__}: {origin}"
        )
        cause = origin.cause if isinstance(origin, ex.RayTaskError) else origin
        return ex.RayTaskError(facts["function_name"], trace, cause).as_instanceof_cause()
    if kind == "RayTaskError":
        return _task_error(failure, unpack)
    if kind == "TaskCancelledError":
        error = ex.TaskCancelledError(TaskID(facts["task"]))
        if name := facts.get("function_name"):
            trace = f"{ex.__name__}.TaskCancelledError: {error}"
            return ex.RayTaskError(name, trace, error).as_instanceof_cause()
        return error
    if kind == "ActorUnavailableError":
        return ex.ActorUnavailableError(message, actor)
    if kind == "ActorDiedError":
        error = ex.ActorDiedError(origin if isinstance(origin, ex.RayTaskError) else None)
        error.actor_id = actor[:ACTOR_ID_SIZE].hex() if actor else None
        error.error_msg = "\n".join(filter(None, (error.error_msg, message)))
        error.args, error.preempted = (error.error_msg,), "preempted" in facts
        return error

    cls: type[ex.RayError] = getattr(ex, kind)
    if issubclass(cls, ex.ObjectLostError):
        error = cls(facts.get("object", b"").hex())
        error.args = (f"{error} {message}",)
        return error
    return cls(message)


def unreadable(error: Exception) -> ex.RaySystemError:
    """For a value whose unpickling raised."""
    return ex.RaySystemError(error, "".join(traceback.format_exception(error)))


def _task_error(failure: Failure, unpack: Unpack | None) -> ex.RayTaskError:
    cause: BaseException = ex.UnserializableException(failure.message)
    if unpack and failure.cause is not None and not isinstance(failure.cause, Failure):
        try:
            if isinstance(rebuilt := unpack(failure.cause), BaseException):
                cause = rebuilt
        except Exception as error:
            cause.__cause__ = error
    error_ = ex.RayTaskError(traceback_str=failure.message, cause=cause, **failure.facts)
    return error_.as_instanceof_cause()
