"""The surroundings of one fixture on Ray: private to it, and off the network.

Left alone, Ray listens on every interface, reports usage, and asks the cloud metadata addresses
where it runs. A test has no use for any of that.
"""

from __future__ import annotations

import atexit
import os
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from localray import shutdown


class Sandbox:
    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="lr", dir="/tmp")  # Short, for Ray's sockets.
        self.environment = {
            "HOME": _home(),
            "PYTHONUSERBASE": site.getuserbase(),  # Which is under the real home.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, on Linux too.
            "RAY_TMPDIR": self.path,
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        # In this process Ray has read that variable already.
        self._patch = pytest.MonkeyPatch()
        self._patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)

    def describe(self) -> Iterator[tuple[str, str]]:
        """Ray shows its workers' output by itself."""
        return iter(())

    def stop_clusters(self) -> None:
        """Disconnect, and end the nodes that this process has started in here."""
        shutdown()
        killed = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):  # It has just ended.
                if os.path.join(self.path, "ray", "session_") in " ".join(child.cmdline()):
                    child.kill()
                    killed.append(child)
        psutil.wait_procs(killed)

    def close(self) -> list[str]:
        """End and remove everything. Leaks are not reported."""
        try:
            self.stop_clusters()
            return []
        finally:
            self._patch.undo()
            shutil.rmtree(self.path, ignore_errors=True)


@cache
def _home() -> str:
    """One for the whole run, since Ray keeps its token there and reads that only once."""
    home = tempfile.mkdtemp(prefix="localray-home")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # Ray then skips the look-up.
    return home
