"""The applications of the `serve` suite, each as deployments and as a plain ASGI application.

The deployments are local classes, so that they travel by value, as those of a script do.
"""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from benchmarks.engines import ROOT
from benchmarks.wrk import Target

TOKENS = 50
MESSAGE = "hello"

# The default of five requests at a time would be what the rows measure.
ROOMY: dict[str, Any] = {"max_ongoing_requests": 1000, "ray_actor_options": {"num_cpus": 0}}


@dataclass(frozen=True)
class Application:
    deployed: Callable[[ModuleType], Any]  # Given the engine's `serve`.
    plain: Callable[[], Any]
    answer: str  # To a POST of MESSAGE.

    def at(self, port: int) -> Target:
        return Target(f"http://127.0.0.1:{port}/", MESSAGE, self.answer)


def deployed_echo(serve: ModuleType) -> Any:
    @serve.deployment(**ROOMY)
    class Echo:
        async def __call__(self, request: Any) -> bytes:
            return await request.body()

        async def same(self, value: int) -> int:
            return value

    return Echo.bind()


def plain_echo() -> Any:
    """It has no framework, so no Python server on this parser and loop can be much faster."""

    async def echo(scope: Any, receive: Any, send: Any) -> None:
        body = (await receive())["body"]
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return echo


def deployed_pipeline(serve: ModuleType) -> Any:
    from fastapi import FastAPI, Request

    api = FastAPI()

    @serve.deployment(**ROOMY)
    async def shout(text: str) -> str:
        return text.upper()

    @serve.deployment(**ROOMY)
    async def count(text: str) -> int:
        return len(text)

    @serve.deployment(**ROOMY)
    @serve.ingress(api)
    class Ingress:
        def __init__(self, shout: Any, count: Any) -> None:
            self.shout, self.count = shout, count

        @api.post("/")
        async def describe(self, request: Request) -> list[str | int]:
            text = await self.shout.remote((await request.body()).decode())
            return [text, await self.count.remote(text)]

    return Ingress.bind(shout.bind(), count.bind())


def plain_pipeline() -> Any:
    """The same work in one process, with no calls between deployments."""
    from fastapi import FastAPI, Request

    api = FastAPI()

    @api.post("/")
    async def describe(request: Request) -> list[str | int]:
        text = (await request.body()).decode().upper()
        return [text, len(text)]

    return api


async def tokens() -> AsyncIterator[str]:
    for number in range(TOKENS):
        await asyncio.sleep(0)  # A model makes one token at a time, for each client in turn.
        yield f"t{number} "


def deployed_tokens(serve: ModuleType) -> Any:
    from starlette.responses import StreamingResponse

    @serve.deployment(**ROOMY)
    async def speak(request: Any) -> Any:
        return StreamingResponse(tokens())

    return speak.bind()


def plain_tokens() -> Any:
    from starlette.responses import StreamingResponse

    async def speak(scope: Any, receive: Any, send: Any) -> None:
        await StreamingResponse(tokens())(scope, receive, send)

    return speak


ECHO = Application(deployed_echo, plain_echo, MESSAGE)
PIPELINE = Application(deployed_pipeline, plain_pipeline, f'["{MESSAGE.upper()}",{len(MESSAGE)}]')
STREAM = Application(deployed_tokens, plain_tokens, "".join(f"t{n} " for n in range(TOKENS)))


def slow_echo(serve: ModuleType, **options: Any) -> Any:
    """Its replicas are always in the middle of requests."""

    @serve.deployment(ray_actor_options={"num_cpus": 0}, **options)
    class SlowEcho:
        async def __call__(self, request: Any) -> bytes:
            await asyncio.sleep(0.005)
            return await request.body()

        async def pid(self) -> int:
            return os.getpid()

    return SlowEcho.bind()


def free_port() -> int:
    """Ray Serve cannot say which port it has picked."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def bare_uvicorn(application: Application) -> Iterator[Target]:
    options = "--factory --loop=uvloop --http=httptools --lifespan=off --no-access-log"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Accepted sockets inherit this, which uvicorn sets only on a port that it has opened.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        fd, factory = listener.fileno(), f"{__name__}:{application.plain.__name__}"
        command = [sys.executable, "-m", "uvicorn", factory, *options.split(), f"--fd={fd}"]
        with subprocess.Popen([*command, "--log-level=error"], cwd=ROOT, pass_fds=[fd]) as server:
            try:
                yield application.at(listener.getsockname()[1])
            finally:
                server.kill()
