"""The errors of Serve."""

from __future__ import annotations

from typing import Any

from localray.exceptions import TaskCancelledError

__all__ = [
    "BackPressureError",
    "DeploymentUnavailableError",
    "RayServeException",
    "RequestCancelledError",
]


class RayServeException(Exception):
    """The base of Serve's errors."""


class BackPressureError(RayServeException):
    """The caller already has `max_queued_requests` requests that wait for a replica."""

    def __init__(
        self,
        num_queued_requests: int,
        max_queued_requests: int,
        status_code: int = 503,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(num_queued_requests, max_queued_requests, status_code, retry_after_s)
        self.status_code = status_code
        self.retry_after_s = retry_after_s
        self.message = (
            "Request dropped due to backpressure "
            f"(num_queued_requests={num_queued_requests}, "
            f"max_queued_requests={max_queued_requests})."
        )

    def __str__(self) -> str:
        return self.message


class RequestCancelledError(RayServeException, TaskCancelledError):
    """The request was cancelled."""

    def __init__(self, request_id: str | None = None) -> None:
        super().__init__()
        self.args = (f"Request {request_id} was cancelled." if request_id else "It was cancelled.",)
        self.request_id = request_id


class DeploymentUnavailableError(RayServeException):
    """The deployment has failed to start, or no longer exists."""

    def __init__(self, deployment_id: Any, reason: str = "it failed to deploy") -> None:
        super().__init__(deployment_id, reason)
        self.message = f"{deployment_id} is unavailable because {reason}."

    def __str__(self) -> str:
        return self.message
