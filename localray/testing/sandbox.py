"""The surroundings of one fixture: private to it, described on failure, and empty afterwards."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from localray.client import current
from localray.cluster.admin import Admin
from localray.cluster_utils import Cluster
from localray.driver import session
from localray.exceptions import RayError
from localray.protocol.addresses import LOCAL_IP, control_socket
from localray.protocol.messages import FlushOutput
from localray.testing.waiting import wait_until
from localray.transport import directories, processes
from localray.util.state.report import status_report

_MARK = "LOCALRAY_SANDBOX"  # Inherited by every process that starts in one.
_LONGEST_ROOT = 24  # Leaves room for our directory, a cluster's in it, and a socket in that.
_DYING = 2  # Seconds for processes that were killed to be gone.
_FROZEN = 1  # Seconds after which a silent node is no longer waited for.
_LOG_LINES = 100


class Sandbox:
    """A temp directory of its own. Clusters are found by their directories, so nothing in here
    can join, or be joined by, a cluster of another test, another run or the `start` command.
    """

    def __init__(self) -> None:
        root = directories.temp_root()
        root = root if len(root) <= _LONGEST_ROOT else b"/tmp"
        directories.sweep(root)
        self._directory = directories.claim(root, str(int.from_bytes(os.urandom(4), "little")))
        self.path = os.fsdecode(self._directory.path)
        self.environment = {"RAY_TMPDIR": self.path, _MARK: self.path}

    def describe(self) -> Iterator[tuple[str, str]]:
        """Titles and texts, for the report of a failed test."""
        for address in self._addresses():
            try:
                with Admin(address) as admin:
                    status = status_report(admin)
            except OSError as error:
                status = str(error)
            yield "localray status", status
        if client := current.client:
            try:
                client.control.ask_briefly(FlushOutput(client.context.job_id), _FROZEN)
            except RayError:
                pass  # It has failed, and what the logs have so far may say why.
        for log in sorted(Path(self.path).glob("*/logs/*.log")):
            if lines := _last_lines(log):
                yield f"localray {log.name}", "\n".join(lines)

    def stop_clusters(self) -> None:
        """Disconnect, and shut down each `Cluster` that this process has started in here."""
        session.shutdown()
        if addresses := self._addresses():  # Only a test that left one pays for the search.
            for cluster in gc.get_objects():
                if issubclass(type(cluster), Cluster) and cluster.address in addresses:
                    cluster.shutdown()

    def close(self) -> list[str]:
        """End and remove everything. Returns what should not have been there."""
        try:
            session.shutdown()
            leaks = [f"the cluster at {address}" for address in self._addresses()]
            self.stop_clusters()
            for address in self._addresses():  # Those of other processes.
                try:
                    with Admin(address) as admin:
                        admin.stop_cluster()
                except OSError:
                    continue  # It has just ended, or else its processes are killed below.
            return leaks + self._kill_orphans()
        finally:
            self._directory.remove()

    def _addresses(self) -> list[str]:
        return [
            f"{LOCAL_IP}:{port}"
            for port, path in directories.claimed(self._directory.path)
            if os.path.exists(control_socket(path)) and directories.is_in_use(path)
        ]

    def _kill_orphans(self) -> list[str]:
        try:
            wait_until(lambda: not self._orphans(), timeout=_DYING)
        except TimeoutError:
            return [name for process in self._orphans() if (name := _kill(process))]
        return []

    def _orphans(self) -> list[psutil.Process]:
        """Our own descendants are spared: a longer-lived fixture or a library may own them."""
        us, found = os.getpid(), []
        for process in psutil.process_iter():
            try:
                is_marked = process.environ().get(_MARK) == self.path
                if is_marked and us not in (process.pid, *processes.ancestors(process.pid)):
                    found.append(process)
            except (psutil.Error, OSError):
                continue  # It has ended, or is another user's.
        return found


def _kill(process: psutil.Process) -> str | None:
    try:
        name = f"process {process.pid}: {' '.join(process.cmdline())[:200]}"
        process.kill()
    except psutil.Error:
        return None
    return name


def _last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 200 * _LOG_LINES))
        return file.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
