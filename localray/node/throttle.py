"""Keeps a job's workers from printing faster than its driver can show. It does no I/O.

After each quarter of a window, the throttle asks the driver to confirm that it has shown the output
so far. While a whole window is unconfirmed, the daemon does not read the workers' pipes, so `print`
waits as it would for a slow terminal.
"""

from collections.abc import Callable
from functools import partial

from localray.protocol.messages import Output

WINDOW = 2**22  # Bytes.
# The pipes of workers that exit must be read even when the window is full. Past this many
# unconfirmed bytes their lines are dropped, or memory would grow without a bound.
MOST = 2**26

_MESSAGE_OVERHEAD, _LINE_OVERHEAD = 256, 64  # About the bytes that each takes, beside its text.

Confirm = Callable[[bytes, Callable[[], None]], object]  # It takes a job's id and a callback.


class Throttle:
    def __init__(self, job: bytes, send: Callable[[Output], object], confirm: Confirm) -> None:
        self._job = job
        self._send = send
        self._confirm = confirm
        self._unconfirmed = 0
        self._unasked = 0
        self._left_out = 0
        self._waiting: dict[Callable[[], object], None] = {}

    def is_open(self) -> bool:
        return self._unconfirmed < WINDOW

    def when_open(self, callback: Callable[[], object]) -> None:
        self._waiting[callback] = None

    def forget(self, callback: Callable[[], object]) -> None:
        self._waiting.pop(callback, None)

    def forward(self, output: Output) -> None:
        if self._unconfirmed > MOST:
            self._left_out += len(output.lines)
            return
        self._send(output)
        text = sum(map(len, output.lines)) + len(output.unfinished)
        size = _MESSAGE_OVERHEAD + _LINE_OVERHEAD * len(output.lines) + text
        self._unconfirmed += size
        self._unasked += size
        if self._unasked >= WINDOW // 4:
            asked, self._unasked = self._unasked, 0
            self._confirm(self._job, partial(self._on_confirmed, asked))

    def _on_confirmed(self, size: int) -> None:
        self._unconfirmed -= size
        if not self.is_open():
            return
        if count := self._left_out:
            self._left_out = 0
            text = f"{count:,} lines were left out, as they came faster than they could be shown."
            self.forward(Output(self._job, "localray", True, [text]))
        waiting, self._waiting = self._waiting, {}
        for callback in waiting:
            callback()
