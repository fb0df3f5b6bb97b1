"""What control and the nodes agree on about logs. Control has workers' output, and a node files."""

import re
from collections.abc import Callable

from localray.protocol.messages import LogPiece

MOST_AT_ONCE = 2**20  # The most bytes in one answer.

_STREAM = re.compile(r"worker-(\d+)\.(out|err)")


def stream_name(pid: int | str, *, is_stderr: bool) -> str:
    return f"worker-{pid}.{'err' if is_stderr else 'out'}"


def pid_of(name: str) -> int | None:
    """The worker whose output a log is, or None for a file."""
    return int(match[1]) if (match := _STREAM.fullmatch(name)) else None


def read_piece(
    read: Callable[[int, int], bytes], start: int, end: int, offset: int | None
) -> LogPiece:
    """Answer a `ReadLog` from a log that has the bytes from `start` to `end`."""
    if offset is None:
        return LogPiece(b"", end, start)
    # An offset is out of range if the log has been trimmed or replaced since the last read.
    offset = offset if start <= offset <= end else start
    data = read(min(end - offset, MOST_AT_ONCE), offset)
    return LogPiece(data, offset + len(data), start)
