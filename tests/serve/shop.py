"""A program that serves the applications of test_http.py until its input ends."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import itertools
import json
import os
import sys
import threading
from typing import Annotated

import numpy as np
from fastapi import APIRouter, BackgroundTasks, FastAPI, Header, Request, WebSocket
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel

import localray as ray
from localray import serve


class Item(BaseModel):
    name: str
    price: float


@contextlib.asynccontextmanager
async def lifespan(_):
    yield {"greeting": "hello"}


api, extras = FastAPI(lifespan=lifespan), APIRouter()
api.state.lock = threading.Lock()


@api.middleware("http")
async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-stamp"] = "yes"
    return response


@api.get("/linger")
def linger(tasks: BackgroundTasks):
    tasks.add_task(asyncio.sleep, 0.5)


@api.get("/greeting")
def greeting(request: Request):
    with request.app.state.lock:
        return request.state.greeting


@serve.deployment
class Taxes:
    def __call__(self, price):
        return price * 2

    def words(self, text):
        yield from text.split()


@serve.deployment
@serve.ingress(api)
class Shop:
    def __init__(self, taxes):
        self.taxes, self.notes = taxes, []

    @api.post("/items/{number}")
    async def add(self, number: int, item: Item, x_by: Annotated[str, Header()] = "") -> Item:
        return Item(name=f"{item.name} {number} {x_by}", price=await self.taxes.remote(item.price))

    @extras.get("/notes")
    def note(self, tasks: BackgroundTasks, text: str = ""):
        tasks.add_task(self.notes.append, text)
        return self.notes

    @api.get("/events")
    def events(self, text: str):
        async def lines():
            async for word in self.taxes.options(stream=True).words.remote(text):
                yield f"data: {word}\n\n"

        return StreamingResponse(lines(), media_type="text/event-stream")

    @api.get("/missing")
    async def missing(self):
        await serve.get_deployment_handle("Nobody", _check_exists=False).remote()

    @api.websocket("/talk")
    async def talk(self, socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text.upper())


api.include_router(extras, prefix="/extra")

VALUES = {
    "none": None,
    "bytes": b"x",
    "text": "é",
    "data": {"a": np.arange(2), "f": np.float32(1.5), "s": {1}, datetime.date(2020, 1, 2): 1},
}


@serve.deployment(max_ongoing_requests=1)
class Plain:
    async def __call__(self, request):
        match request.url.path.removeprefix("/plain/").split("/"):
            case ["value", name]:
                return VALUES[name]
            case ["size"]:
                return len(await request.body())
            case ["scope"]:
                return [request.scope["root_path"], request.headers["x-request-id"], os.getpid()]
            case ["fail"]:
                raise ValueError("a secret")
            case ["header"]:
                return Response(headers={"x-said": request.query_params["text"]})
            case ["hang"]:
                await asyncio.Event().wait()
            case ["endless"]:
                return StreamingResponse(self.endless())
            case ["count"]:
                return (f"{number} " for number in range(3))
            case ["break"]:
                return (f"{1 // number}" for number in (1, 0))
            case ["large"]:
                return bytes(20_000_000)
        return "plain"

    async def endless(self):
        for _ in itertools.count():
            yield bytes(50_000)


if __name__ == "__main__":
    ray.init("local", num_cpus=4)
    serve.start(http_options={"port": 0, **json.loads(sys.argv[1])})
    serve.run_many(
        [
            serve.RunTarget(Shop.bind(Taxes.bind()), "shop", "/shop"),
            serve.RunTarget(Plain.bind(), "plain", "/plain"),
        ]
    )
    print(serve.get_url(), flush=True)
    sys.stdin.read()
