"""The entry point of every process that localray starts.

    head (becomes control) ─fork─▶ node daemon ─fork─▶ template ─fork─▶ workers

A node that is added later starts at the daemon.

Each fork comes before the imports that only one side needs, so the sides load in parallel.
"""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

from localray.cluster import directories, processes
from localray.rpc.blocking import BlockingConnection
from localray.rpc.messages import Launch, StartWorker
from localray.rpc.wire import Parser


def main() -> None:
    role, *descriptors = sys.argv[1:]
    del sys.argv[1:]
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The launching thread's mask is inherited.
    roles: dict[str, Callable[..., None]] = {"head": _head, "node": _added_node, "worker": _worker}
    processes.run_and_exit(partial(roles[role], *map(int, descriptors)))


def _head(lifeline_fd: int, listener_fd: int, lock: int) -> None:
    for fd in (lifeline_fd, listener_fd, lock):
        os.set_inheritable(fd, False)
    lifeline = BlockingConnection(socket.socket(fileno=lifeline_fd))
    listener = socket.socket(fileno=listener_fd)
    launch = lifeline.receive()
    if not isinstance(launch, Launch):
        os.close(lock)  # The launcher died, or changed its mind.
        directories.sweep(directories.socket_root())
        return

    def node() -> None:
        lifeline.socket.close()
        listener.close()
        os.close(lock)
        os.setsid()
        _node(launch)

    gc.freeze()  # Collections would otherwise write to, and so copy, the pages that forks share.
    node_pid = processes.fork(node)

    from localray.cluster.control.server import ControlServer

    ControlServer(launch, directories.Directory(launch.directory, lock), node_pid).run(
        listener, lifeline.socket
    )


def _added_node(lifeline_fd: int) -> None:
    with socket.socket(fileno=lifeline_fd) as sock:
        launch = BlockingConnection(sock).receive()
    if isinstance(launch, Launch):
        gc.freeze()
        _node(launch)


def _node(launch: Launch) -> None:
    orders, orders_end = socket.socketpair()
    pipes, pipes_end = socket.socketpair()

    def template() -> None:
        from localray.cluster.node.template import Template
        from localray.worker.main import run_worker

        orders.close()
        pipes.close()
        try:
            # What a task needs to submit others can wait until the first worker is under way.
            Template(orders_end, pipes_end, run_worker).run(partial(import_module, "localray.api"))
        finally:
            processes.kill_session(os.getsid(0))

    template_pid = processes.fork(template)
    orders_end.close()
    pipes_end.close()

    from localray.cluster.node.daemon import Daemon

    Daemon(launch, template_pid, orders, pipes).run()


def _worker(spec_fd: int) -> None:
    """A worker that needs an interpreter of its own."""
    from localray.worker.main import run_worker

    with open(spec_fd, "rb") as file:
        (message,) = Parser().feed(file.read())
    assert isinstance(message, StartWorker)
    run_worker(message.spec)
