"""ASGI's lifespan protocol. uvicorn's own would log a failure that we must hand to `serve.run`."""

from __future__ import annotations

import asyncio
from typing import Any

from starlette.types import ASGIApp, Message


class Lifespan:
    def __init__(self, app: ASGIApp, state: dict[str, Any]) -> None:
        self._events: asyncio.Queue[Message] = asyncio.Queue()
        self._answers: asyncio.Queue[Message] = asyncio.Queue()
        self._scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}
        self._task = asyncio.create_task(self._run(app))

    async def start(self) -> None:
        await self._tell("startup")

    async def stop(self) -> None:
        if not self._task.done():
            await self._tell("shutdown")

    async def _tell(self, event: str) -> None:
        self._events.put_nowait({"type": f"lifespan.{event}"})
        answer = await self._answers.get()
        if answer["type"].endswith(".failed"):
            raise RuntimeError(f"The app's {event} failed.\n{answer.get('message', '')}")

    async def _run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._events.get, self._answers.put)
        except Exception:
            pass  # It has either reported this as a failure, or does not know the protocol.
        finally:
            self._answers.put_nowait({"type": "ended"})
