"""Serve's own metrics. A replica or a server has a meter only if the cluster exports metrics."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from localray.serve import metrics as located
from localray.serve.context import RequestContext
from localray.util import metrics

if TYPE_CHECKING:
    from starlette.types import Message, Scope, Send

_MILLISECONDS = (
    *(1, 2, 5, 10, 20, 50, 100, 200, 300, 400, 500),
    *(1000 * seconds for seconds in (1, 2, 5, 10, 60, 120, 300, 600)),
)
_FIRST_ERROR_STATUS = 400


class ReplicaMeter:
    """The metrics of one replica. Make it inside the replica, whose names become its tags."""

    def __init__(self) -> None:
        self._requests = located.Counter(
            "serve_deployment_request_counter", "Requests that ended without an error.", ("route",)
        )
        self._errors = located.Counter(
            "serve_deployment_error_counter",
            "Requests that ended with an exception.",
            ("route", "exception_type"),
        )
        self._latency = located.Histogram(
            "serve_deployment_processing_latency_ms",
            "Milliseconds that requests spent in the replica.",
            _MILLISECONDS,
            ("route",),
        )
        self._ongoing = located.Gauge("serve_replica_processing_queries", "Requests under way.")
        self._health = located.Gauge(
            "serve_deployment_replica_healthy", "1 if the latest health check passed, and else 0."
        )
        self._count = 0

    def on_health(self, is_healthy: bool) -> None:
        self._health.set(int(is_healthy))
        self._ongoing.set(self._count)

    def on_start(self) -> None:
        self._count += 1
        self._ongoing.set(self._count)

    def on_end(self, context: RequestContext, started: float, error_type: str) -> None:
        self._count -= 1
        self._ongoing.set(self._count)
        tags = {"route": context.route}
        self._latency.observe(1000 * (monotonic() - started), tags)
        if error_type:
            self._errors.inc(tags=tags | {"exception_type": error_type})
        else:
            self._requests.inc(tags=tags)


class HttpMeter:
    """The metrics of HTTP requests.

    They are tagged with the application's prefix and never with the path, so that clients cannot
    create series.
    """

    def __init__(self) -> None:
        keys = ("application", "route", "method", "status_code")
        self._requests = metrics.Counter("serve_num_http_requests", "HTTP responses.", keys)
        self._errors = metrics.Counter(
            "serve_num_http_error_requests",
            "HTTP responses with a status of 400 or more.",
            (*keys[:-1], "error_code"),
        )
        self._latency = metrics.Histogram(
            "serve_http_request_latency_ms",
            "Milliseconds until the end of an HTTP response.",
            _MILLISECONDS,
            keys,
        )

    def tap(self, context: RequestContext, scope: Scope, send: Send) -> Tap:
        return Tap(self, context, scope.get("method", "WS"), send)

    def on_response(self, context: RequestContext, method: str, status: int, since: float) -> None:
        tags = {
            "application": context.app_name,
            "route": context.route,
            "method": method,
            "status_code": str(status),
        }
        self._requests.inc(tags=tags)
        self._latency.observe(1000 * (monotonic() - since), tags)
        if status >= _FIRST_ERROR_STATUS:
            self._errors.inc(tags=tags | {"error_code": str(status)})


class Tap:
    """Wraps one request's `send`, so that only the process that answers the request counts it."""

    def __init__(self, meter: HttpMeter, context: RequestContext, method: str, send: Send) -> None:
        self._meter = meter
        self._context = context
        self._method = method
        self._send = send
        self._status = 0
        self._started = monotonic()

    async def __call__(self, message: Message) -> None:
        await self._send(message)
        if message["type"] == "http.response.start":
            self._status = message["status"]
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            self.on_response(self._status)

    def on_response(self, status: int) -> None:
        self._meter.on_response(self._context, self._method, status, self._started)
