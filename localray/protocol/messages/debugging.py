"""Between a worker and the driver of its job, by way of control."""

from localray.protocol.messages.base import Request


class Prompt(Request[str | None]):
    """A debugger's output. The answer is a line that was typed, or None if none can be."""

    worker: bytes
    session: int
    title: str  # Says whose it is, when the terminal changes hands.
    text: str
    is_last: bool = False  # It wants no line, and gives up its turn.


class AwaitExit(Request[None]):
    """Driver to control. Answered once the worker is dead."""

    worker: bytes


class Covered(Request[None]):
    """What coverage.py has seen run, by file: lines, or with `branch` the steps between them."""

    lines: list[tuple[bytes, list[int]]]
    arcs: list[tuple[bytes, list[tuple[int, int]]]]


class ReportCoverage(Request[list[None]]):
    """To control, which asks each worker of the job. One answers when its `Covered` has been."""

    job: bytes
