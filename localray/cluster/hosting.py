"""Starts this host's part of a cluster that spans hosts: its head, or one more node."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from localray.cluster import listening
from localray.cluster.admin import Admin
from localray.cluster.launch import Head, Launcher, Ports
from localray.cluster.node_spec import node_spec
from localray.core.config import Config, load_config
from localray.protocol.handshake import tls_difference
from localray.protocol.messages import Introduce
from localray.protocol.specs import NodeSpec
from localray.transport import directories, network, tokens


class Options(NamedTuple):
    shape: dict[str, Any]  # The node's resources and labels, as `node_spec` takes them.
    ip: str | None
    node_port: int
    temp: bytes | None
    detached: bool
    memory: int | None = None
    spill: bytes | None = None  # By default, `temp`.
    settings: dict[str, Any] | None = None  # The head's.
    tls: bool = True

    def node_spec(self, config: Config, ip: str, *, is_head: bool) -> NodeSpec:
        spill = self.spill or self.temp
        return node_spec(
            config, **self.shape, memory=self.memory, spill_root=spill, is_head=is_head, ip=ip
        )

    def launcher_options(self, ports: Ports) -> dict[str, Any]:
        return {
            "keep_logs_in": self.temp,
            "ports": ports,
            "detached": self.detached,
            # Blank the token, or a task that logs its environment would reveal it.
            "variables": {tokens.VARIABLE: ""},
        }


def start_head(options: Options, port: int, job_listeners: Sequence[socket.socket] = ()) -> Head:
    """It takes over `job_listeners`, on which it serves the REST API."""
    config, interface = load_config(options.settings), listening.interface(options.ip)
    node = options.node_spec(config, interface.ip, is_head=True)
    token = tokens.load_or_create()
    identity = network.identity(token) if options.tls else None
    with ExitStack() as opened:
        control, own = (_listen(opened, interface, number) for number in (port, options.node_port))
        ports = Ports(control, own, job_listeners)
        head = Head(**options.launcher_options(ports))
        _launch_and_wait(head, node, lambda: head.found(config, node, token, identity))
    return head


def join(options: Options, address: str) -> Launcher:
    with Admin(address, tls=options.tls) as admin, ExitStack() as opened:
        access, facts = admin.access, admin.ask(Introduce())
        # On a host that has a part of the cluster already, no handshake has compared the two.
        if access.token and options.tls != bool(access.identity):
            difference = tls_difference(cluster_has_tls=not options.tls)
            raise ConnectionError(f"Cannot join {address}. {difference}")
        interface = listening.interface(options.ip, default=access.ip)
        control = facts.control
        # Keep the address that worked from this host, which may not be the one control knows.
        control.ip, control.port = access.control.ip, access.control.port
        access.control, access.ip, access.patience = control, interface.ip, facts.config.cutoff
        node = options.node_spec(facts.config, interface.ip, is_head=False)
        # A cluster with no token listens on no network, and then neither does its new node.
        ports = Ports([], _listen(opened, interface, options.node_port) if access.token else [])
        member = Launcher("member", **options.launcher_options(ports))
        _launch_and_wait(member, node, lambda: member.launch(facts.config, node, access))
    return member


def _listen(opened: ExitStack, interface: listening.Interface, port: int) -> list[socket.socket]:
    while True:
        listeners = [opened.enter_context(sock) for sock in interface.listen(port)]
        path = directories.find_port(listeners[0].getsockname()[1])
        if not (path and directories.is_in_use(path)):
            return listeners
        if port:  # The port is free, but a private runtime uses its number as an address.
            raise FileExistsError(f"{interface.ip}:{port} is in use.")


def _launch_and_wait(launched: Launcher, node: NodeSpec, launch: Callable[[], None]) -> None:
    """Launch a node and wait until it has joined. If that fails, stop it and remove its files."""
    try:
        launch()
        with Admin(launched.access.address) as admin:
            admin.await_node(node.id, launched.config.raylet_start_wait_time_s, launched.is_running)
    except BaseException as error:
        last_words = launched.stop(force=True)
        if isinstance(error, OSError):
            raise ChildProcessError(f"The node failed to start. {error}\n{last_words}") from None
        raise
