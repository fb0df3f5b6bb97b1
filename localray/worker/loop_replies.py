"""The replies of an async actor, whose event loop must never wait for control or the daemon."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from localray.client.client import Client
from localray.client.objects.local_store import LocalStore
from localray.client.objects.store import Recipient
from localray.client.refs import Entry
from localray.core.background import Background
from localray.core.clock import now
from localray.protocol.messages import Call, Message
from localray.protocol.values import Blob
from localray.worker.mailbox import Channel
from localray.worker.replies import Replies

if TYPE_CHECKING:
    from localray.store.arena import Part

Step = Callable[[], object]

_SNAPSHOT_RATE = 1e9  # Bytes a second, into memory that is yet to be touched.
_LONG_SNAPSHOT = 0.004  # Seconds.


class LoopReplies(Replies):
    """Serves one loop. Values are pickled on it, and each step that could wait is only noted.

    Whoever causes such steps must await `finish` next, before any other coroutine can run.
    """

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        assert isinstance(client.store, LocalStore), "a worker is on its node"
        self.steps: list[Step] = []
        self.unfinished = 0  # The calls that are in `finish`.
        self._store = client.store
        self._serializer = client.serializer.writing_to(self)
        self._thread = Background("loop-replies")

    def write(
        self, parts: Sequence[Part], sizes: Sequence[int], recipient: Recipient | None
    ) -> tuple[Blob, Entry | None]:
        blob, entry = self._store.begin_write(parts, sizes, recipient)
        if blob.offset < 0 and (copying := sum(sizes) / _SNAPSHOT_RATE) > _LONG_SNAPSHOT:
            # A snapshot would hold up the loop too, so the daemon gets as long as that would take.
            if self._store.try_finish_write(blob, parts, now() + copying):
                return blob, entry
            blob, entry = self._store.begin_write(parts, sizes, recipient)
        if blob.offset < 0:
            # Other calls run meanwhile, and may change the arrays that this one has returned.
            snapshot = [[bytes(piece) for piece in part] for part in parts]
            self.steps.append(partial(self._finish_write, blob, snapshot, entry))
        return blob, entry

    def send(self, channel: Channel, message: Message) -> None:
        if self.steps:
            self.steps.append(partial(channel.reply, (message,)))
        else:
            channel.reply((message,))

    def confirm(self, caller: bytes, call: Call, keeps: Sequence[Entry], item: bytes = b"") -> None:
        if keeps or not self._objects.may_reply():
            self.steps.append(partial(super().confirm, caller, call, keeps, item))

    async def finish(self) -> None:
        """Run the steps on a thread, and raise what one raises.

        A cancel takes effect only afterwards. Otherwise the call's next message could overtake
        these, or contradict them.
        """
        steps, self.steps = self.steps, []
        loop = asyncio.get_running_loop()
        finished: asyncio.Future[Exception | None] = loop.create_future()
        self._thread.submit(
            _run, steps, lambda it: loop.call_soon_threadsafe(finished.set_result, it)
        )
        cancel = None
        self.unfinished += 1
        while not finished.done():
            try:
                await asyncio.shield(finished)
            except asyncio.CancelledError as cancelled:
                cancel = cancelled
        self.unfinished -= 1
        if error := finished.result() or cancel:
            raise error

    def close(self, timeout: float) -> None:
        self._thread.close(timeout)

    def _finish_write(self, blob: Blob, parts: Sequence[Part], _entry: Entry | None) -> None:
        self._store.finish_write(blob, parts)


def _run(steps: list[Step], report: Callable[[Exception | None], object]) -> None:
    outcome = None
    try:
        for step in steps:
            step()
    except Exception as error:
        outcome = error
    with suppress(RuntimeError):  # The loop has been closed.
        report(outcome)
