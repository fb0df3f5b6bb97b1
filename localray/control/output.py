"""The latest output of each worker.

All of it passes through control on its way to the drivers, so here it outlasts its node at no
further cost, whether or not logs are kept on disk.
"""

from collections import OrderedDict, deque

from localray.protocol.logs import read_piece, stream_name
from localray.protocol.messages import LogInfo, LogPiece, Output, ReadLog

MOST_OF_A_STREAM = 2**22  # Bytes.
MOST_HELD = 2**25
_RUN_OVERHEAD, _STREAM_OVERHEAD = 150, 1000  # About the bytes that each takes, beside its text.


class _Stream:
    def __init__(self) -> None:
        self.runs: deque[tuple[bytes, bytes]] = deque()  # Whole lines, after the id of their call.
        self.start = self.end = 0  # Offsets in all that was ever written.

    @property
    def footprint(self) -> int:
        return self.end - self.start + _RUN_OVERHEAD * len(self.runs) + _STREAM_OVERHEAD

    def append(self, call: bytes, lines: list[str]) -> None:
        text = "\n".join([*lines, ""]).encode()
        self.runs.append((call, text))
        self.end += len(text)

    def trim(self, most: int) -> None:
        while self.runs and self.footprint > most:
            self.start += len(self.runs.popleft()[1])


class RecentOutput:
    def __init__(self) -> None:
        # By node and name. The one that was least recently written comes first.
        self._streams: OrderedDict[tuple[bytes, str], _Stream] = OrderedDict()
        self._held = 0

    def add(self, node: bytes, output: Output) -> None:
        _, has_pid, pid = output.source.rpartition("pid=")
        if not (output.lines and has_pid):
            return
        key = node, stream_name(pid, is_stderr=output.is_stderr)
        stream = self._streams.pop(key, None)
        self._held -= stream.footprint if stream else 0
        self._streams[key] = stream = stream or _Stream()
        first = 0
        for call, count in output.calls or [(b"", len(output.lines))]:
            stream.append(call, output.lines[first : first + count])
            first += count
        stream.trim(MOST_OF_A_STREAM)
        self._held += stream.footprint
        while self._held > MOST_HELD:
            self._held -= self._streams.popitem(last=False)[1].footprint

    def listing(self, only: bytes) -> list[LogInfo]:
        return [
            LogInfo(node, name, stream.end - stream.start)
            for (node, name), stream in self._streams.items()
            if only in (b"", node)
        ]

    def read(self, request: ReadLog) -> LogPiece | None:
        if (stream := self._streams.get((request.node, request.name))) is None:
            return None
        if not request.call and request.offset in (None, stream.end):  # This needs no text.
            return LogPiece(b"", stream.end, stream.start)
        data = b"".join([text for call, text in stream.runs if request.call in (b"", call)])
        start = 0 if request.call else stream.start

        def read(size: int, offset: int) -> bytes:
            return data[offset - start : offset - start + size]

        return read_piece(read, start, start + len(data), request.offset)
