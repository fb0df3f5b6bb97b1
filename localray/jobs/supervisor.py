"""The actor that runs one attempt of a job's entrypoint, in the job's runtime environment.

The entrypoint stays in its node's session, so it ends with this worker or with the node, as any
child of a task does. The supervisor adopts orphans, so it can also find a process that has left.
"""

import os
import select
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from localray.client import current
from localray.compat.environment import export as export_alias
from localray.core import system
from localray.core.clock import now

NICENESS = "RAY_worker_niceness"

_PIECE = 2**16  # Bytes. A result of this size does not go through the store.
_GATHERING = 0.02  # Seconds for which a short piece of output waits for more.
_GRACE = "RAY_JOB_STOP_WAIT_TIME_S"  # From SIGTERM to SIGKILL.
_USUAL_GRACE = 3.0
_REAP_TIMEOUT = 5.0


class Prepared(NamedTuple):
    node_id: str
    stop_timeout: float  # Seconds from `stop` to the last output, unless this actor is frozen.


class Progress(NamedTuple):
    output: bytes
    exit_code: int | None  # It comes with the last output.


class JobSupervisor:
    def prepare(self, variables: dict[str, str], has_own_path: bool) -> Prepared:
        """Start no process, so that the caller may abandon this call and leave nothing behind."""
        assert current.client
        context = current.client.context
        system.adopt_orphans()
        if not has_own_path:  # So `python` is one that has localray, even with no active venv.
            _put_on_path(os.path.dirname(sys.executable))
        export_alias()  # No other `ray` could join this cluster.
        ours = {"RAY_ADDRESS": context.address, "PYTHONUNBUFFERED": "1"}
        self._environment = {**os.environ, **ours, **variables}
        self._grace = float(self._environment.get(_GRACE) or _USUAL_GRACE)
        self._deadline = 0.0  # For what is left of the process tree.
        self._exit_code: int | None = None
        self._is_over = threading.Event()
        self._output, self._input = os.pipe()
        self._wake_reader, self._wake_writer = os.pipe()
        return Prepared(context.node.id.hex(), self._grace + 2 * _REAP_TIMEOUT)

    def launch(self, entrypoint: str) -> None:
        shell = shutil.which("bash") or "/bin/sh"
        self._pid = os.posix_spawn(
            shell,
            [shell, "-c", entrypoint],
            self._environment,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, self._input, 1),
                (os.POSIX_SPAWN_DUP2, self._input, 2),
            ],
            setpgroup=0,  # Or else a job's `kill 0` would end the node.
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these.
            setsigmask=(),
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def read(self) -> Progress:
        """Wait for output or for the end."""
        select.select([self._output, self._wake_reader], [], [])
        output = self._take(_PIECE)
        if len(output) < _PIECE // 8:
            self._is_over.wait(_GATHERING)
        is_over = self._is_over.is_set()  # If so, all that was written is in the pipe by now.
        output += self._take(_PIECE - len(output))
        return Progress(output, self._exit_code if is_over and len(output) < _PIECE else None)

    def stop(self) -> None:
        self._deadline = now() + self._grace
        self._signal_all(signal.SIGTERM)
        if not self._is_over.wait(self._grace):
            self._signal_all(signal.SIGKILL)

    def _take(self, most: int) -> bytes:
        is_ready = most and select.select([self._output], [], [], 0)[0]
        return os.read(self._output, most) if is_ready else b""

    def _watch(self) -> None:
        """Reap every child. After the entrypoint's end, end what it has left."""
        while (ended := os.wait())[0] != self._pid:
            pass
        while _has_children() and now() < self._deadline:
            time.sleep(0.01)
        with suppress(OSError):  # Only Linux makes us the parent of the orphans.
            os.killpg(self._pid, signal.SIGKILL)
        give_up = now() + _REAP_TIMEOUT
        while _has_children() and now() < give_up:
            self._signal_all(signal.SIGKILL)
            time.sleep(0.002)
        self._exit_code = os.waitstatus_to_exitcode(ended[1])
        self._is_over.set()
        os.write(self._wake_writer, b"!")

    def _signal_all(self, number: int) -> None:
        import psutil

        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.send_signal(number)


def _has_children() -> bool:
    """It reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _put_on_path(directory: str) -> None:
    os.environ["PATH"] = os.pathsep.join([directory, os.environ.get("PATH", os.defpath)])
