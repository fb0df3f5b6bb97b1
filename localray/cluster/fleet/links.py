"""The launcher's side: a link to each host's agent, and the steps that start a cluster."""

from __future__ import annotations

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from localray.core.clock import now
from localray.core.version import __version__

MARK = "localray-agent:"  # This starts each answer, because a login script may print too.
WARNING = b"localray-warning\n"  # The head's agent writes this when it gets SIGUSR1.

# Each host runs this with `python -c`. It reports the versions of Python and localray, and works
# on any Python 3, with or without localray. It is one line with no backslash or exclamation mark,
# since it passes through a login shell that may be csh or fish.
BOOT = (
    "import sys, json, importlib, importlib.util; sys.path[:] = filter(None, sys.path); "
    'found = importlib.util.find_spec("localray") '
    'and importlib.import_module("localray.core.version"); '
    f'print("{MARK}" + json.dumps(dict(executable=sys.executable, '
    'python="%d.%d" % sys.version_info[:2], localray=getattr(found, "__version__", None))), '
    "flush=True); order = sys.stdin.readline(); "
    'order and importlib.import_module("localray.cluster.fleet.agent").serve(order)'
)

_UNDO_TIMEOUT = 15  # Seconds for agents to undo their work.

Answer = dict[str, Any]


class FleetError(Exception):
    """Its message has a line for each host that failed."""


class Plan(NamedTuple):
    """The settings that are the same for all hosts."""

    token: str | None
    interface: str | None
    port: int
    node_port: int
    temp_dir: str | None
    detached: bool
    tls: bool


class Link:
    """A connection to one host's agent, through a command that runs BOOT there."""

    def __init__(self, host: str, command: Sequence[str], **options: Any) -> None:
        self.host = host
        self._program = os.path.basename(command[0])
        self._unread = b""
        # Errors go to a file, as a pipe could fill up or be kept open by a shared ssh connection.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=pipe, stdout=pipe, stderr=self._errors, **options
            )
        except OSError as error:
            self._errors.close()
            raise FleetError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._has_answered = False

    def send(self, order: str, **arguments: Any) -> None:
        with suppress(BrokenPipeError):  # The agent is gone, and `receive` reports why.
            self._input.write(json.dumps([order, arguments]).encode() + b"\n")

    def receive(self, deadline: float) -> Answer:
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        while b"\n" not in (rest := self._unread.partition(MARK.encode())[2]):
            if not poll.poll(max(0, deadline - now()) * 1000):
                return self._failure("It did not answer in time. To wait longer, raise --timeout.")
            if not (data := self._output.read(2**16)):
                return self._failure(f"{self._program} {self._ending(deadline)}.")
            self._unread += data
        line, _, self._unread = rest.partition(b"\n")
        self._has_answered = True
        return dict(json.loads(line))

    def take_warning(self) -> bool:
        """Whether the agent has had SIGUSR1 since the last call. It never waits."""
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        if poll.poll(0):
            self._unread = self._unread[-len(WARNING) :] + self._output.read(2**16)
        _, found, self._unread = self._unread.rpartition(WARNING)
        return bool(found)

    def hang_up(self) -> None:
        self._input.close()
        if not self._has_answered:  # The agent has nothing to undo, and ssh or srun may be stuck.
            self._process.terminate()

    def close(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - now()))
        self._process.kill()
        self._process.wait()
        self._output.close()
        self._errors.close()

    def _ending(self, deadline: float) -> str:
        try:
            return f"exited with status {self._process.wait(max(0, deadline - now()))}"
        except subprocess.TimeoutExpired:
            return "closed its output without an answer"

    def _failure(self, what: str) -> Answer:
        fd = self._errors.fileno()
        words = os.pread(fd, 2000, max(0, os.fstat(fd).st_size - 2000)).decode(errors="replace")
        return {"error": "\n".join([what, *words.strip().splitlines()])}


class Fleet:
    """The first host is the head. Leaving the `with` undoes all that was not kept."""

    def __init__(self, timeout: float) -> None:
        self.links: list[Link] = []
        self._timeout = timeout  # This applies to each step, which all hosts take together.

    def check(self, remedy: str) -> None:
        """Wait for every agent, and name the hosts that lack this localray and Python."""
        python = "{}.{}".format(*sys.version_info)
        greetings = self._receive_all(self.links)
        for greeting in greetings.values():
            if "error" in greeting:
                continue
            if (greeting["python"], greeting["localray"]) != (python, __version__):
                has = f"localray {greeting['localray']}" if greeting["localray"] else "no localray"
                greeting["error"] = (
                    f"{greeting['executable']} is Python {greeting['python']} with {has}, but "
                    f"Python {python} with localray {__version__} is needed. {remedy}"
                )
        _raise_errors(greetings)

    def start(self, plan: Plan, shapes: Sequence[Mapping[str, Any]]) -> Answer:
        """Start a node of each shape on its host. Returns the `address` and the `identity`."""
        head, *members = self.links
        head.send("start", address=None, shape=shapes[0], **plan._asdict())
        (cluster,) = self.gather([head])
        for link, shape in zip(members, shapes[1:], strict=True):
            link.send("start", address=cluster["address"], shape=shape, **plan._asdict())
        self.gather(members)
        return cluster

    def keep(self) -> None:
        """Let the cluster outlive the links. The head goes last, since nodes end when it does."""
        for links in (self.links[1:], self.links[:1]):
            for link in links:
                link.send("keep")
            self.gather(links)

    def gather(self, links: Sequence[Link]) -> list[Answer]:
        _raise_errors(answers := self._receive_all(links))
        return list(answers.values())

    def _receive_all(self, links: Sequence[Link]) -> dict[str, Answer]:
        deadline = now() + self._timeout
        return {link.host: link.receive(deadline) for link in links}

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        for link in self.links:
            link.hang_up()
        deadline = now() + _UNDO_TIMEOUT
        for link in self.links:
            link.close(deadline)


def _raise_errors(answers: Mapping[str, Answer]) -> None:
    errors = [f"{host}: {answer['error']}" for host, answer in answers.items() if "error" in answer]
    if errors:
        raise FleetError("\n".join(error.strip().replace("\n", "\n    ") for error in errors))
