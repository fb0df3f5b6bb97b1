"""Finds out, before any trial starts, whether other hosts can use the experiment's storage.

Equal paths prove nothing: each host has a /home of its own. So each must read a file that the
driver has written, and write one that the driver then reads.
"""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterable, Mapping
from typing import Any

import localray
from localray.exceptions import RayError
from localray.filesystems.location import Location
from localray.training.errors import TuneError
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_logger = logging.getLogger("localray.tune")

_ANSWER = 30.0  # Seconds for a node to start a process and answer.

Node = Mapping[str, Any]  # An entry of `localray.nodes()`.


def check_reach(directory: Location, first_checkpoint: str | None) -> None:
    """Costs nothing on one host."""
    own_host = (localray.util.get_node_ip_address(), socket.gethostname())
    nodes = (node for node in localray.nodes() if not node["Draining"])
    probe(directory, nodes_elsewhere(nodes, own_host), first_checkpoint)


def nodes_elsewhere(nodes: Iterable[Node], own_host: tuple[str, str]) -> list[Node]:
    """The nodes that can run trials, and whose address or host name is not the driver's."""
    return [
        node
        for node in nodes
        if (node["NodeManagerAddress"], node["NodeManagerHostname"]) != own_host
        and node["Resources"].keys() & {"CPU", "GPU"}  # A dead one has none.
    ]


def probe(directory: Location, nodes: list[Node], first_checkpoint: str | None = None) -> None:
    """Raise unless each of the nodes shares the directory and the checkpoint with this process."""
    if not nodes:
        return
    if not directory.is_remote:
        os.makedirs(directory.path, exist_ok=True)
    marker = directory / f".reach-{os.urandom(8).hex()}"
    marker.write(b"driver")
    calls = [_ask(node["NodeID"], marker, first_checkpoint) for node in nodes]
    try:
        localray.wait(calls, num_returns=len(calls), timeout=_ANSWER)
        problems = [
            f"{_describe(node)} {problem}"
            for node, call in zip(nodes, calls, strict=True)
            if (problem := _problem(marker, node, call))
        ]
    finally:
        for call in calls:
            localray.cancel(call)
        for file in (marker, *(_reply(marker, node["NodeID"]) for node in nodes)):
            file.remove()
    if problems:
        raise TuneError(
            f"Trials on other hosts cannot use {directory}: {'; '.join(problems)}. Set "
            "storage_path to a directory that all hosts share, such as one on NFS, or to a URI "
            "such as s3://bucket/runs."
        )


def _reply(marker: Location, node_id: str) -> Location:
    return marker.parent / f"{marker.name}-{node_id}"


def _ask(node_id: str, marker: Location, checkpoint: str | None) -> localray.ObjectRef[str | None]:
    """It takes no CPU, so it runs on a node that is busy too."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    answer = localray.remote(num_cpus=0, scheduling_strategy=there)(_answer)
    return answer.remote(node_id, marker, checkpoint)


def _answer(node_id: str, marker: Location, checkpoint: str | None) -> str | None:
    """What keeps this node from using the storage, if anything."""
    try:
        if not marker.appears():
            return "does not see the driver's files there"
        if checkpoint and not Location(checkpoint).exists():
            return f"does not see {checkpoint}, the checkpoint to restore, so copy that there too"
        _reply(marker, node_id).write(b"node")
    except Exception as error:  # Each kind of file system has errors of its own.
        return f"cannot use it ({type(error).__name__}: {error})"
    return None


def _problem(marker: Location, node: Node, call: localray.ObjectRef[str | None]) -> str | None:
    try:
        problem = localray.get(call, timeout=0)
    except RayError as error:  # The node's death or delay says nothing about the storage.
        _logger.warning("Could not check the storage from %s: %s", _describe(node), error)
        return None
    if problem or _reply(marker, node["NodeID"]).appears():
        return problem
    return "writes files there that the driver does not see"


def _describe(node: Node) -> str:
    return f"the node {node['NodeID'][:8]} on {node['NodeManagerHostname']}"
