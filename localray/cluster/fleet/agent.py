"""The agent that runs on each host. It answers each of the launcher's orders with a line."""

import json
import os
import signal
import sys
from typing import Any

from localray.cluster import hosting, listening
from localray.cluster.admin import Admin
from localray.cluster.fleet.links import MARK, WARNING
from localray.cluster.launch import Launcher
from localray.exceptions import AuthenticationError
from localray.protocol.messages import ListNodes
from localray.transport import directories, discovery, tokens


def serve(line: str) -> None:
    """Serve orders until stdin ends. `line` is the first, which `links.BOOT` has already read."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    agent = _Agent()
    try:
        while line:
            order, arguments = json.loads(line)
            try:
                answer = getattr(agent, order)(**arguments) or {}
            except (OSError, TypeError, ValueError) as error:
                answer = {"error": str(error)}
            print(MARK + json.dumps(answer), flush=True)
            line = sys.stdin.readline()
    except (KeyboardInterrupt, BrokenPipeError):
        pass
    finally:
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        agent.undo()


class _Agent:
    def __init__(self) -> None:
        self._launched: Launcher | None = None

    def start(
        self,
        *,
        address: str | None,
        token: str | None,
        shape: dict[str, Any],
        interface: str | None,
        port: int,
        node_port: int,
        temp_dir: str | None,
        detached: bool,
        tls: bool,
    ) -> dict[str, str]:
        """Start a node, or the head if `address` is None. `token` defaults to this host's own."""
        if token:
            os.environ[tokens.VARIABLE] = token
        elif not tokens.load():
            raise AuthenticationError(
                f"It does not see the token in {tokens.path()}. Set {tokens.FILE_VARIABLE} to a "
                "path that all hosts share."
            )
        ip = listening.address_of(interface) if interface else None
        temp = None if temp_dir is None else directories.writable("--temp-dir", temp_dir)
        options = hosting.Options(shape, ip, node_port, temp, detached, tls=tls)
        if not detached:
            # Slurm may send its warning to every process of a step. Those of the node inherit this.
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if address:
            self._launched = hosting.join(options, address)
            return {}
        self._launched = head = hosting.start_head(options, port)
        if not detached:
            signal.signal(signal.SIGUSR1, lambda *_: os.write(sys.stdout.fileno(), WARNING))
        with Admin(head.address) as admin:
            return {"address": head.address, "identity": _identity(admin)}

    def keep(self) -> None:
        self._launched = None

    def stop(self, address: str, identity: str) -> dict[str, bool]:
        """End the cluster whose head is here, but not a later one that has its address."""
        if discovery.directory_at(address):
            with Admin(address) as admin:
                if _identity(admin) == identity:
                    admin.stop_cluster()
                    return {"was_running": True}
        return {"was_running": False}

    def undo(self) -> None:
        if self._launched:
            self._launched.stop()


def _identity(admin: Admin) -> str:
    return admin.ask(ListNodes())[0].info.id.hex()
