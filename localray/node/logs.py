"""A node's logs: the files in its log directory, and the latest output of each worker.

That output is held in memory, within limits, so it is there whether or not logs are kept on disk.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from localray.core.text import printable
from localray.protocol.messages import LogPiece, Output

_MOST_AT_ONCE = 2**20  # The most bytes in one answer, and the most that are kept of one stream.
_MOST_HELD = 2**24  # The most bytes that are kept of all streams together.
_MOST_STREAMS = 2000
_LARGEST_FILE = 2**29  # At this size workers.log becomes workers.log.1, which replaces the last.
_LARGEST_RUNTIME_LOG = 2**26

_PID = re.compile(r".*pid=(\d+)", re.DOTALL)


class _OutputTail:
    def __init__(self) -> None:
        self.data = bytearray()
        self.start = 0  # How many bytes have been dropped from the front.

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def append(self, data: bytes) -> None:
        self.data += data
        if (excess := len(self.data) - _MOST_AT_ONCE) > 0:
            # Cut at the end of a line if there is one, so that the tail starts with a whole line.
            excess = self.data.find(b"\n", excess - 1, -1) + 1 or excess
            del self.data[:excess]
            self.start += excess

    def read(self, size: int, offset: int) -> bytes:
        return bytes(self.data[offset - self.start : offset - self.start + size])


class RecentOutput:
    """The latest output of each worker. Only the reactor's thread may use it."""

    def __init__(self) -> None:
        self._streams: dict[str, _OutputTail] = {}  # The least recently written comes first.
        self._held = 0

    def add(self, output: Output) -> None:
        if not (output.lines and (source := _PID.match(output.source))):
            return
        name = f"worker-{source[1]}.{'err' if output.is_stderr else 'out'}"
        stream = self._streams[name] = self._streams.pop(name, _OutputTail())
        self._held -= len(stream.data)
        stream.append("\n".join([*output.lines, ""]).encode())
        self._held += len(stream.data)
        while self._held > _MOST_HELD or len(self._streams) > _MOST_STREAMS:
            self._held -= len(self._streams.pop(next(iter(self._streams))).data)

    def sizes(self) -> dict[str, int]:
        return {name: len(stream.data) for name, stream in self._streams.items()}

    def read(self, name: str, offset: int | None, lines: int) -> LogPiece | None:
        stream = self._streams.get(name)
        return _read_piece(stream.read, stream.start, stream.end, offset, lines) if stream else None


def append_to_log(directory: bytes, output: Output) -> None:
    """This may block, so the reactor's thread must not do it."""
    path = directory + b"/workers.log"
    if not os.path.isdir(directory):  # Somebody has deleted the logs, perhaps to make room.
        os.makedirs(directory, 0o700, exist_ok=True)
    with open(path, "a", encoding="utf-8") as log:
        log.writelines(f"({output.source}) {line}\n" for line in output.lines)
        is_full = log.tell() >= _LARGEST_FILE
    if is_full:
        os.replace(path, path + b".1")


def limit_runtime_log(directory: bytes) -> None:
    """Keep only its latest lines, once it is large. The reactor's thread must not do this.

    It is the stderr of several processes, which append to it, so it cannot be replaced.
    """
    with suppress(OSError), open(directory + b"/runtime.log", "r+b") as log:
        if log.seek(0, os.SEEK_END) >= _LARGEST_RUNTIME_LOG:
            log.seek(-_MOST_AT_ONCE, os.SEEK_END)
            latest = log.read().partition(b"\n")[2]
            log.seek(0)
            log.write(b"[Earlier lines were dropped.]\n" + latest)
            log.truncate()


class LogFiles:
    """Reads the log directory. That may block, so the reactor's thread must not do it."""

    def __init__(self, directory: bytes) -> None:
        self._directory = os.fsdecode(directory)

    def sizes(self) -> dict[str, int]:
        try:
            return {
                entry.name: entry.stat().st_size
                for entry in list(os.scandir(self._directory))
                if entry.is_file(follow_symlinks=False) and printable(entry.name) == entry.name
            }
        except OSError:
            return {}

    def read(self, name: str, offset: int | None, lines: int) -> LogPiece | None:
        size = self.sizes().get(name)
        if size is None:  # Only listed files are read, so no name can lead out of the directory.
            return None
        try:
            with open(os.path.join(self._directory, name), "rb") as file:
                return _read_piece(
                    lambda n, at: os.pread(file.fileno(), n, at), 0, size, offset, lines
                )
        except OSError:
            return None


def _read_piece(
    read: Callable[[int, int], bytes], start: int, end: int, offset: int | None, lines: int
) -> LogPiece:
    if offset is not None:
        # An offset is out of range if the log has been trimmed or replaced since the last read.
        offset = offset if start <= offset <= end else start
        data = read(min(end - offset, _MOST_AT_ONCE), offset)
        return LogPiece(data, offset + len(data))
    size = min(end - start, _MOST_AT_ONCE)
    last = read(size, end - size).splitlines(keepends=True)[-lines:] if lines else []
    return LogPiece(b"".join(last), end)
