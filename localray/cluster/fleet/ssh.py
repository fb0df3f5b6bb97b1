"""Clusters that `up` starts through ssh, and the records by which `down` finds them."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from localray.cluster.fleet.links import BOOT, Fleet, FleetError, Link, Plan

_REMEDY = "Install those there, or name another interpreter with --python."


class Route(msgspec.Struct):
    """How to get to an interpreter on a host."""

    ssh: list[str]
    python: str | None

    def link(self, host: str) -> Link:
        # A virtual environment is rarely on the PATH that ssh gives, but often at the same path.
        usual = (sys.executable, "python{}.{}".format(*sys.version_info), "python3")
        candidates = shlex.join([self.python.removeprefix("~/")] if self.python else usual)
        missing = f"It has no Python at {candidates}. Name its interpreter with --python."
        script = (
            f'for p in {candidates}; do command -v "$p" >/dev/null && exec "$p" -c "$1"; done; '
            'echo "$2" >&2; exit 127'
        )
        remote = shlex.join(["sh", "-c", script, "sh", BOOT, missing])
        return Link(host, [*self.ssh, "-T", "--", host, remote])  # A terminal would echo the token.


class Record(msgspec.Struct):
    head: str  # The name by which ssh knows the head's host.
    address: str
    identity: str
    route: Route

    @property
    def path(self) -> Path:
        """A later cluster at the same place replaces this one's record."""
        return _directory() / f"{self.head}-{self.address}.json".replace("/", "_")


def records() -> list[Record]:
    found = []
    for path in sorted(_directory().glob("*.json")):
        try:
            found.append(msgspec.json.decode(path.read_bytes(), type=Record))
        except msgspec.DecodeError:
            raise FleetError(f"{path} is no record of a cluster. Remove it.") from None
    return found


def up(
    hosts: Sequence[str], route: Route, plan: Plan, shape: Mapping[str, Any], timeout: float
) -> Record:
    _directory().mkdir(0o700, parents=True, exist_ok=True)
    with Fleet(timeout) as fleet:
        fleet.links.extend(map(route.link, hosts))
        fleet.check(_REMEDY)
        record = Record(hosts[0], route=route, **fleet.start(plan, [shape] * len(hosts)))
        record.path.write_bytes(msgspec.json.encode(record))
        fleet.keep()
    return record


def down(record: Record, timeout: float) -> bool:
    """Stop the head, whose nodes end with it. Returns whether the cluster was still running."""
    with Fleet(timeout) as fleet:
        fleet.links.append(head := record.route.link(record.head))
        fleet.gather([head])
        head.send("stop", address=record.address, identity=record.identity)
        (answer,) = fleet.gather([head])
    record.path.unlink(missing_ok=True)
    return bool(answer["was_running"])


def _directory() -> Path:
    return Path(os.path.expanduser("~/.localray/clusters"))
