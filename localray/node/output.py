"""Reads a worker's stdout or stderr, and turns it into lines with their source."""

import os
import re
from collections import deque

from localray.node import redrawing
from localray.node.throttle import Throttle
from localray.protocol.messages import Output
from localray.protocol.wire import CALL_SOURCE, READ_SIZE, SOURCE_MARK
from localray.transport.reactor import Reactor

_LONGEST_LINE = 2**20
_MOST_READS = 32  # These empty a full pipe, yet a worker that never stops cannot stall a flush.
_NESTED_BAR_WAIT = 1.0  # Seconds to wait and see whether a newline leads to a nested progress bar.
_CALL = re.compile(CALL_SOURCE + rb"((?:[0-9a-f]{2})*)")


class Lines:
    """Splits a worker's bytes into lines and names their source. It does no I/O."""

    def __init__(self, job: bytes, *, is_stderr: bool) -> None:
        self.pid = 0
        self.recent: deque[str] = deque(maxlen=20)
        self.undecided = b""
        self._job = job
        self._is_stderr = is_stderr
        self._name = ""
        self._call = b""
        self._partial = b""

    def feed(self, data: bytes) -> list[Output]:
        data, self.undecided = self._partial + self.undecided + data, b""
        if b"\r" in data:
            data, self.undecided = redrawing.split_undecided(redrawing.flatten(data))
        return self._split(data)

    def decide(self) -> list[Output]:
        """Release the newline that was held back, since no nested progress bar has followed it."""
        data, self.undecided = self._partial + self.undecided, b""
        return self._split(data)

    def finish(self) -> list[Output]:
        outputs = self.decide() if self.undecided else []
        return outputs + self._split(self._partial + b"\n") if self._partial else outputs

    def _split(self, data: bytes) -> list[Output]:
        *complete, self._partial = data.split(b"\n")
        if len(self._partial) > _LONGEST_LINE:
            complete.append(self._partial)
            self._partial = b""
        outputs, count = [self._new_output()], 0  # Of the lines since the last mark.
        for raw in complete:
            text, mark, name = raw.partition(SOURCE_MARK)
            if text or not mark:
                outputs[-1].lines.append(redrawing.as_shown(text))
                self.recent.append(outputs[-1].lines[-1][:500])
                count += 1
            if not mark:
                continue
            if count:
                outputs[-1].calls.append((self._call, count))
            call = _CALL.fullmatch(name)
            self._call, count = bytes.fromhex(call[1].decode()) if call else b"", 0
            if not call:
                self._name = name.decode(errors="replace")
                outputs.append(self._new_output())
        if count:
            outputs[-1].calls.append((self._call, count))
        is_redrawn = b"\r" in self._partial or redrawing.UP in self._partial
        if is_redrawn and b"\0" not in self._partial:
            outputs[-1].unfinished = redrawing.as_shown(self._partial)
            self._partial = redrawing.latest(self._partial)
        return [output for output in outputs if output.lines or output.unfinished]

    def _new_output(self) -> Output:
        return Output(self._job, f"{self._name} pid={self.pid}".lstrip(), self._is_stderr, [])


class OutputPipe:
    def __init__(self, reactor: Reactor, lines: Lines, throttle: Throttle) -> None:
        self.lines = lines
        self._reactor = reactor
        self._throttle = throttle
        self._deliver = throttle.forward
        self._fd, self.write_end = os.pipe()
        self._watched = False
        self._reads = 0
        os.set_blocking(self._fd, False)

    def start(self, pid: int) -> None:
        self.lines.pid = pid
        self._watch()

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

    def _on_readable(self, _: int) -> None:
        if self._throttle.is_open():
            self._read()
        else:
            self._unwatch()
            self._throttle.when_open(self._watch)

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, READ_SIZE)
        except BlockingIOError:
            return False
        if not data:
            self._unwatch()
        for output in self.lines.feed(data) if data else ():
            self._deliver(output)
        self._reads += 1
        if self.lines.undecided:
            self._reactor.call_later(_NESTED_BAR_WAIT, self._decide, self._reads)
        return bool(data)

    def _decide(self, reads: int) -> None:
        if reads == self._reads and self.lines.undecided:
            for output in self.lines.decide():
                self._deliver(output)

    def _watch(self) -> None:
        self._watched = True
        self._reactor.watch(self._fd, self._on_readable)

    def _unwatch(self) -> None:
        self._throttle.forget(self._watch)
        if self._watched:
            self._watched = False
            self._reactor.unwatch(self._fd)
