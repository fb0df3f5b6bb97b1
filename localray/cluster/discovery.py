"""Finds the cluster that an address means. Each leaves a note in its directory: who started it."""

import os

from localray.cluster import directories
from localray.rpc.sockets import LOCAL_IP

STARTED = "start"  # In place of a pid, for a cluster made by the `start` command.

_NOTE = b"/launcher"


def leave_note(directory: bytes, launcher: str) -> None:
    with open(directory + _NOTE, "w") as note:
        note.write(launcher)


def started_clusters() -> list[str]:
    """The addresses of this user's clusters that `start` made, newest first."""
    return [address for address, launcher in _running() if launcher == STARTED]


def own_clusters() -> list[str]:
    """The addresses of those that this process or an ancestor started, nearest and newest first."""
    import psutil

    running = _running()
    family = [str(process.pid) for process in (psutil.Process(), *psutil.Process().parents())]
    return [address for pid in family for address, launcher in running if launcher == pid]


def resolve_auto() -> str:
    given = os.environ.get("RAY_ADDRESS")
    if given and given != "auto":
        return given
    for address in (*own_clusters(), *started_clusters()):
        return address
    raise ConnectionError(
        "Could not find any running cluster for the address 'auto'. Start one with `localray start "
        "--head`, set RAY_ADDRESS, or call init() for a private one."
    )


def find(address: str) -> tuple[int, bytes]:
    """The port and directory of the control process or node at an address."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit()):
        raise ValueError(
            f"The address {address!r} is malformed. Give 'local', 'auto' or 'HOST:PORT', such as "
            "the ['address'] of what init() returned in another program."
        )
    if host not in (LOCAL_IP, "localhost"):
        raise ConnectionError(
            f"Cannot reach {address}: localray runs on one machine. Use {LOCAL_IP}:PORT, or unset "
            "RAY_ADDRESS to start a runtime here."
        )
    if directory := directories.find_port(int(port)):
        return int(port), directory
    raise ConnectionError(
        f"No cluster of this user is running at {address}. To start a new one, call init('local')."
    )


def _running() -> list[tuple[str, str]]:
    found = []
    for port, path in directories.claimed(directories.socket_root()):
        try:
            with open(path + _NOTE) as note:
                launcher, made = note.read(), os.fstat(note.fileno()).st_mtime_ns
        except OSError:
            continue  # A node's directory, or one that is being removed.
        if directories.is_in_use(path):
            found.append((made, f"{LOCAL_IP}:{port}", launcher))
    return [(address, launcher) for _, address, launcher in sorted(found, reverse=True)]
