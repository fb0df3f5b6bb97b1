"""Finds a log, and reads it piece by piece. `get_log` and `localray logs` share this."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from localray.core.ids import NodeID
from localray.protocol.logs import MOST_AT_ONCE, stream_name
from localray.protocol.messages import JobCall, LogPiece, ReadLog
from localray.util.state import tables, tasks
from localray.util.state.query import Row
from localray.util.state.source import Ask


class Log(NamedTuple):
    node_id: str
    name: str
    task_id: str = ""  # If only that task's lines are meant.

    def read(self, ask: Ask, offset: int | None) -> LogPiece:
        """What follows an offset, or with None, only where the log starts and ends."""
        node = NodeID.from_hex(self.node_id).binary()
        answers = ask(ReadLog(node, self.name, offset, call=bytes.fromhex(self.task_id)))
        if not answers:
            raise ConnectionError(f"The node {self.node_id} is unknown, dead or not answering.")
        if answers[0] is None:
            raise FileNotFoundError(f"The node {self.node_id} has no log named {self.name!r}.")
        return answers[0]

    def backwards(self, ask: Ask) -> Iterator[LogPiece]:
        """All of it, from the last piece to the first."""
        end, start = (bounds := self.read(ask, None)).end, bounds.start
        while end > start:
            offset = max(start, end - MOST_AT_ONCE)
            piece = self.read(ask, offset)
            start, offset = piece.start, piece.end - len(piece.data)
            if offset >= end:  # The rest has been dropped meanwhile.
                return
            yield LogPiece(piece.data[: end - offset], end, start)
            end = offset

    def pieces(self, ask: Ask, tail: int, follow: bool, interval: float) -> Iterator[bytes]:
        """The last `tail` lines, or all if it is negative. With `follow`, it never ends."""
        offset, end = self._window(ask, tail)
        while follow or offset < end:
            try:
                piece = self.read(ask, offset)
            except FileNotFoundError:  # A worker has a log only once it has printed.
                piece = LogPiece(b"", 0)
            offset = piece.end
            if piece.data:
                yield piece.data
            elif follow:
                time.sleep(interval)
            else:
                return

    def _window(self, ask: Ask, tail: int) -> tuple[int, int]:
        try:
            offset = end = self.read(ask, None).end
        except FileNotFoundError:
            return 0, 0
        if tail <= 0:
            return (0 if tail else end), end
        for index, piece in enumerate(self.backwards(ask)):
            # The newline that ends the last line starts no other.
            data = piece.data if index else piece.data.removesuffix(b"\n")
            before, *lines = data.rsplit(b"\n", tail)
            offset = piece.end - len(piece.data)
            if not (tail := tail - len(lines)):
                return offset + len(before) + 1, end
        return offset, end


class JobLog(NamedTuple):
    """That of a submitted job, which the job server keeps."""

    submission_id: str

    def pieces(self, ask: Ask, tail: int, follow: bool, interval: float) -> Iterator[bytes]:
        """As `Log.pieces`, but it ends with the job."""
        from localray.job_submission import channels, requests

        def read(offset: int, wait: float) -> requests.LogPiece:
            path = f"{channels.job_path(self.submission_id)}/output?offset={offset}&wait={wait}"
            answer = ask(JobCall("GET", path))
            assert answer, "a request that may start the job server has an answer"
            if answer.status != 200:
                raise ValueError(answer.body.decode())
            return msgspec.json.decode(answer.body, type=requests.LogPiece)

        written = [first := read(0, 0)]
        while written[-1].data and written[-1].end < first.size:
            written.append(read(written[-1].end, 0))
        lines = b"".join(piece.data for piece in written).splitlines(keepends=True)
        yield b"".join(lines if tail < 0 else lines[max(0, len(lines) - tail) :])
        piece = written[-1]
        while follow and not piece.is_last:
            piece = read(piece.end, interval)
            if piece.data:
                yield piece.data


def choose_node(ask: Ask, node_id: str | None, node_ip: str | None) -> str:
    """Of those that match, the first that lives. With neither, that is the head."""
    for node in sorted(tables.nodes(ask), key=lambda node: node["state"] == "DEAD"):
        if node_id in (None, node["node_id"]) and node_ip in (None, node["node_ip"]):
            return str(node["node_id"])
    raise ValueError(f"No node has {node_id=} and {node_ip=}. list_nodes() shows them all.")


def of_actor(ask: Ask, id: str, *, is_stderr: bool) -> Log:
    for actor in tables.actors(ask):
        if actor["actor_id"] == id and actor["pid"]:
            return Log(actor["node_id"], stream_name(actor["pid"], is_stderr=is_stderr))
    raise ValueError(f"No actor with the id {id} has started. list_actors() shows them all.")


def of_task(ask: Ask, id: str, attempt: int, *, is_stderr: bool) -> Log:
    for row in tasks.tasks(ask):
        if (row["task_id"], row["attempt_number"]) == (id, attempt) and row["worker_pid"]:
            return Log(row["node_id"], stream_name(row["worker_pid"], is_stderr=is_stderr), id)
    raise ValueError(f"No attempt {attempt} of a task with the id {id} has run.")


def of_worker(ask: Ask, pid: int, node_id: str | None, node_ip: str | None, is_stderr: bool) -> Log:
    def matches(row: Row) -> bool:
        is_there = node_id in (None, row["node_id"]) and node_ip in (None, row["ip"])
        return is_there and (row["worker_type"], row["pid"]) == ("WORKER", pid)

    nodes = {row["node_id"] for row in tables.workers(ask) if matches(row)}
    if not nodes:
        raise ValueError(f"No worker with the pid {pid} has run there. See list_workers().")
    if len(nodes) > 1:
        raise ValueError(f"Several nodes have had a worker with the pid {pid}. Give a node_id.")
    return Log(nodes.pop(), stream_name(pid, is_stderr=is_stderr))
