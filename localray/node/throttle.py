"""Keeps a job's workers from printing faster than its driver can show. No I/O.

Now and then a question follows the output, which is answered once all before it has been shown.
While too much is unconfirmed the pipes go unread, so `print` waits as it would for a slow terminal.
"""

from collections.abc import Callable
from functools import partial

from localray.protocol.messages import Output

WINDOW = 2**22  # Bytes.
MOST = 2**26  # The pipes of workers that end must be read anyway. Past this, that is left out.

_MESSAGE, _LINE = 256, 64  # About what these take up, beside their text.

Confirm = Callable[[bytes, Callable[[], None]], object]  # Takes a job, and whom to tell.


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
        lines = output.lines
        size = _MESSAGE + _LINE * len(lines) + sum(map(len, lines)) + len(output.unfinished)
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
