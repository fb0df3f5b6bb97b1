"""Answers HTTP in a replica, with the user's ASGI app or else with their `__call__`."""

from __future__ import annotations

import asyncio
import json
import re
from time import monotonic
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from localray.serve import asgi, logs
from localray.serve.board import Board
from localray.serve.config import DeploymentConfig, HTTPOptions
from localray.serve.context import RequestContext, current_request
from localray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from localray.serve.http import answers
from localray.serve.http.borrower import Borrower
from localray.serve.http.relay import RelayedRequests
from localray.serve.logs import logger
from localray.serve.meters import ReplicaMeter
from localray.serve.replica.lifespan import Lifespan
from localray.serve.replica.servable import GENERATORS, Servable
from localray.serve.replica.slots import Slots

_TURN = 0.001  # Seconds that a stream which never waits may keep the loop.
_has_control_character = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search
_TEXT, _BYTES, _JSON = b"text/plain; charset=utf-8", b"text/plain", b"application/json"
_REFUSALS = (BackPressureError, DeploymentUnavailableError)


class Ingress:
    def __init__(
        self, servable: Servable, slots: Slots, board: Board, meter: ReplicaMeter | None
    ) -> None:
        self.relay = RelayedRequests(self.answer)
        self._servable = servable
        self._meter = meter
        self._borrower = Borrower(self.answer, slots, board)
        self._app: ASGIApp = self._call_handler
        self._lifespan: Lifespan | None = None
        self._state: dict[str, Any] = {}
        self._root_path = ""
        self._logs_access = False

    def configure(self, config: DeploymentConfig) -> None:
        self._logs_access = bool(config.logging_config and config.logging_config.enable_access_log)
        # With a limit on the queue, requests must wait in the proxy, which counts them.
        self._borrower.may_park = config.max_queued_requests < 0

    async def start(self, options: HTTPOptions | None) -> None:
        if asgi.is_ingress(self._servable.object):
            self._app = await asgi.app_of(self._servable.object)
            if handlers := getattr(self._app, "exception_handlers", None):
                for refusal in _REFUSALS:  # Otherwise FastAPI would answer them with a 500.
                    handlers.setdefault(refusal, _refusal_as_response)
            self._lifespan = Lifespan(self._app, self._state)
            await self._lifespan.start()
        if options:
            self._root_path = options.root_path.rstrip("/")
            self._borrower.listen(options)

    @property
    def has_connections(self) -> bool:
        return self._borrower.has_loans

    def stop_borrowing(self) -> None:
        self._borrower.return_unstarted()

    async def stop(self) -> None:
        if self._lifespan:
            await self._lifespan.stop()

    def abort(self) -> None:
        self._borrower.close()

    async def answer(
        self, scope: Scope, receive: Receive, send: Send, context: RequestContext
    ) -> None:
        """Answer one request. Errors become responses, so this raises only when it is cancelled."""
        current_request.set(context)
        scope["state"] = self._state.copy()
        scope["root_path"] = self._root_path + context.route.rstrip("/")
        if self._root_path:
            scope["path"] = self._root_path + scope["path"]
            scope["raw_path"] = self._root_path.encode() + scope["raw_path"]
        reply = _Reply(send)
        if self._meter:
            self._meter.on_start()
        try:
            await self._app(scope, receive, reply.send)
            if not reply.status:
                raise RuntimeError("The app has returned without sending a response.")
        except ClientDisconnect:
            context.cancel_children()
        except asyncio.CancelledError:
            context.cancel_children()
            raise
        except (Exception, SystemExit) as error:
            reply.error_type = type(error).__name__
            await self._answer_error(scope, reply, error)
        finally:
            if self._meter:
                self._meter.on_end(context, reply.started, reply.error_type)
            if self._logs_access:
                what = f"{scope.get('method', 'WS')} {scope['path']} {reply.status or 'CANCELLED'}"
                logs.log_access(what, reply.started)

    async def _answer_error(self, scope: Scope, reply: _Reply, error: BaseException) -> None:
        cause = getattr(error, "cause", error)  # It may have come from another deployment.
        if isinstance(cause, _REFUSALS):
            answer = answers.for_refusal(cause)
        elif scope["type"] == "websocket" and type(error).__name__ == "WebSocketDisconnect":
            return
        else:
            logger.error("Request failed.", exc_info=error)
            answer = answers.INTERNAL_ERROR
        if not reply.status:
            await answer.send(scope, reply.send)

    async def _call_handler(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await answers.Answer(400, "WebSockets need an ASGI app, with serve.ingress.").send(
                scope, send
            )
            return
        servable = self._servable
        takes_request = servable.method("__call__").takes_arguments
        args = (Request(scope, receive, send),) if takes_request else ()
        result = await servable.call("__call__", args, {})
        if isinstance(result, Response):
            await result(scope, receive, send)
        elif isinstance(result, GENERATORS):
            await self._stream(result, send)
        else:
            body, kind = _encode(result)
            headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    async def _stream(self, generator: Any, send: Send) -> None:
        """The first item decides the content type, and an error before it is still a 500."""
        head: Message | None = {"type": "http.response.start", "status": 200}
        async with self._servable.items(generator) as items:
            async for item in items:
                body, kind = _encode(item)
                if head:
                    await send({**head, "headers": [(b"content-type", kind)]})
                    head = None
                await send({"type": "http.response.body", "body": body, "more_body": True})
        if head:
            await send(head)
        await send({"type": "http.response.body"})


class _Reply:
    """Stands between the app and the server's `send`."""

    __slots__ = ("status", "error_type", "started", "_send", "_turn_ends")

    def __init__(self, send: Send) -> None:
        self.status = 0
        self.error_type = ""
        self.started = self._turn_ends = monotonic()
        self._send = send

    async def send(self, message: Message) -> None:
        if not self.status:
            # uvicorn refuses such a header too, but too late for a 500 to take its place.
            for name, value in message.get("headers") or ():
                if _has_control_character(name + value):
                    raise ValueError(f"The header {name!r} has a control character: {value!r}.")
            self.status = message.get("status", 101)
        await self._send(message)
        # A stream that never waits would starve other requests, and never see its client leave.
        if message.get("more_body", self.status == 101) and monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = monotonic() + _TURN


async def _refusal_as_response(_: Request, error: Exception) -> Response:
    answer = answers.for_refusal(getattr(error, "cause", error))
    headers = {name.decode(): value.decode() for name, value in answer.extra_headers}
    return Response(answer.text, answer.status, headers, "text/plain")


def _encode(value: Any) -> tuple[bytes, bytes]:
    if isinstance(value, str):
        return value.encode(), _TEXT
    if value is None or isinstance(value, bytes):
        return value or b"", _BYTES
    try:
        return _to_json(value).encode(), _JSON
    except TypeError:  # A key that JSON lacks, such as a date. `default` is not asked about keys.
        return _to_json(_plain(value)).encode(), _JSON


def _plain(value: Any) -> Any:
    """Convert a value that `json` cannot write into one that it can."""
    if hasattr(value, "tolist"):  # numpy's arrays and numbers, tensors, and pandas' Series.
        return value.tolist()
    if type(value).__module__.startswith("pandas") and hasattr(value, "columns"):
        return value.to_dict(orient="records")
    import numpy as np
    from fastapi.encoders import jsonable_encoder

    return jsonable_encoder(value, custom_encoder={np.ndarray: _plain, np.generic: _plain})


_to_json = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
