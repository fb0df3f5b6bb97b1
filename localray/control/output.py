"""The latest output of each worker.

All of it passes through control on its way to the drivers, so here it outlasts its node at no
further cost, whether or not logs are kept on disk. The lines of failed calls are the ones that
people come for, so those are set aside when their turn comes to be dropped.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple

from localray.protocol.logs import read_piece, stream_name
from localray.protocol.messages import LogInfo, LogPiece, Output, ReadLog

MOST_OF_A_STREAM, MOST_HELD = 2**22, 2**25  # Bytes.
MOST_OF_A_FAILURE, MOST_SET_ASIDE = 2**18, 2**22
_FAILURES_KEPT = 1000
_RUN_OVERHEAD, _STREAM_OVERHEAD = 150, 1000  # About the bytes that each takes, beside its text.

_Run = tuple[bytes, bytes]  # The id of a call, and whole lines of its own.


class _Key(NamedTuple):
    node: bytes
    name: str
    call: bytes = b""


class _Stream:
    def __init__(self) -> None:
        self.runs: deque[_Run] = deque()
        self.start = self.end = 0  # Offsets in all that was ever written.

    @property
    def footprint(self) -> int:
        return self.end - self.start + _RUN_OVERHEAD * len(self.runs) + _STREAM_OVERHEAD


class _Streams(OrderedDict[_Key, _Stream]):
    """The one that was least recently written comes first."""

    def __init__(self, most_of_one: int, most: int) -> None:
        super().__init__()
        self._most_of_one = most_of_one
        self._room = most

    def append(self, key: _Key, run: _Run) -> list[tuple[_Key, _Run]]:
        """Returns the runs that it displaces."""
        stream = self.pop(key, None)
        self._room += stream.footprint if stream else 0
        self[key] = stream = stream or _Stream()
        stream.runs.append(run)
        stream.end += len(run[1])
        dropped = []
        while len(stream.runs) > 1 and stream.footprint > self._most_of_one:
            dropped.append((key, oldest := stream.runs.popleft()))
            stream.start += len(oldest[1])
        self._room -= stream.footprint
        while self._room < 0:
            key, stream = self.popitem(last=False)
            self._room += stream.footprint
            dropped += [(key, run) for run in stream.runs]
        return dropped


class RecentOutput:
    def __init__(self) -> None:
        self._streams = _Streams(MOST_OF_A_STREAM, MOST_HELD)
        self._set_aside = _Streams(MOST_OF_A_FAILURE, MOST_SET_ASIDE)
        self._failed: OrderedDict[bytes, None] = OrderedDict()

    def add(self, node: bytes, output: Output) -> None:
        _, has_pid, pid = output.source.rpartition("pid=")
        if not (output.lines and has_pid):
            return
        key, first = _Key(node, stream_name(pid, is_stderr=output.is_stderr)), 0
        for call, count in output.calls or [(b"", len(output.lines))]:
            text = "\n".join([*output.lines[first : first + count], ""]).encode()
            first += count
            for place, run in self._streams.append(key, (call, text)):
                if run[0] in self._failed:
                    self._set_aside.append(place._replace(call=run[0]), run)

    def on_failed(self, calls: Iterable[bytes]) -> None:
        for call in calls:
            self._failed[call] = None
            if len(self._failed) > _FAILURES_KEPT:
                self._failed.popitem(last=False)

    def listing(self, only: bytes) -> list[LogInfo]:
        return [
            LogInfo(key.node, key.name, stream.end - stream.start)
            for key, stream in self._streams.items()
            if only in (b"", key.node)
        ]

    def read(self, request: ReadLog) -> LogPiece | None:
        key, call = _Key(request.node, request.name), request.call
        stream, aside = self._streams.get(key), self._set_aside.get(key._replace(call=call))
        if stream and not call and request.offset in (None, stream.end):  # This needs no text.
            return LogPiece(b"", stream.end, stream.start)
        if not (sources := [each for each in (aside, stream) if each]):
            return None
        data = b"".join([text for each in sources for id, text in each.runs if call in (b"", id)])
        start = sources[0].start if aside or not call else 0

        def read(size: int, offset: int) -> bytes:
            return data[offset - start : offset - start + size]

        return read_piece(read, start, start + len(data), request.offset)
