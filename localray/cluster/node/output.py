"""Reads a worker's stdout or stderr, and turns it into lines with their source."""

import os
from collections import deque
from collections.abc import Callable

from localray.rpc.messages import Output
from localray.rpc.reactor import Reactor
from localray.rpc.wire import READ_SIZE, SOURCE_MARK

_LONGEST_LINE = 2**20
_MOST_READS = 32  # More than a pipe holds, yet a process that never stops cannot keep us.


class Lines:
    """The decisions, without the pipe."""

    def __init__(self, job: bytes, *, is_stderr: bool) -> None:
        self.pid = 0
        self.recent: deque[str] = deque(maxlen=20)
        self._job = job
        self._is_stderr = is_stderr
        self._name = ""
        self._partial = b""

    def feed(self, data: bytes) -> list[Output]:
        *complete, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > _LONGEST_LINE:
            complete.append(self._partial)
            self._partial = b""
        outputs = [self._new_output()]
        for raw in complete:
            text, mark, name = raw.partition(SOURCE_MARK)
            if text or not mark:
                outputs[-1].lines.append(_as_shown(text))
                self.recent.append(outputs[-1].lines[-1][:500])
            if mark:
                self._name = name.decode(errors="replace")
                outputs.append(self._new_output())
        if b"\r" in self._partial and b"\0" not in self._partial:
            outputs[-1].unfinished = _as_shown(self._partial)
            self._partial = self._partial[max(0, self._partial.rstrip(b"\r").rfind(b"\r")) :]
        return [output for output in outputs if output.lines or output.unfinished]

    def finish(self) -> list[Output]:
        return self.feed(b"\n") if self._partial else []

    def _new_output(self) -> Output:
        return Output(self._job, f"{self._name} pid={self.pid}".lstrip(), self._is_stderr, [])


def _as_shown(line: bytes) -> str:
    """A carriage return starts the line again, so only the last version counts."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="backslashreplace")


class OutputPipe:
    def __init__(self, reactor: Reactor, lines: Lines, deliver: Callable[[Output], None]) -> None:
        self.lines = lines
        self._reactor = reactor
        self._deliver = deliver
        self._fd, self.write_end = os.pipe()
        self._watched = False
        os.set_blocking(self._fd, False)

    def start(self, pid: int) -> None:
        self.lines.pid = pid
        self._watched = True
        self._reactor.watch(self._fd, lambda _: self._read())

    def flush(self) -> None:
        """Deliver all that was written so far, a last unfinished line too."""
        for _ in range(_MOST_READS):
            if not self._read():
                break
        for output in self.lines.finish():
            self._deliver(output)

    def close(self) -> None:
        self.flush()
        self._unwatch()
        os.close(self._fd)

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, READ_SIZE)
        except BlockingIOError:
            return False
        if not data:
            self._unwatch()
        for output in self.lines.feed(data) if data else ():
            self._deliver(output)
        return bool(data)

    def _unwatch(self) -> None:
        if self._watched:
            self._watched = False
            self._reactor.unwatch(self._fd)
