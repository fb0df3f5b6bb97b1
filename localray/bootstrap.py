"""The entry point of every process that localray starts.

    head (becomes control) ─fork─▶ node daemon ─fork─▶ template ─fork─▶ workers

A node that is added later, or joins from another host, starts at the daemon.

Each fork comes after the imports that both sides need, so the sides share that work and memory.
It comes before the imports that only one side needs, so the sides load those in parallel.
"""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

from localray.protocol.messages import Launch, StartWorker
from localray.protocol.wire import Parser
from localray.transport import directories, processes
from localray.transport.blocking import BlockingConnection

_SHARED_IMPORTS = (
    "ctypes",
    "dataclasses",
    "traceback",
    "localray.core.background",
    "localray.core.gpus",
    "localray.shipping.runtime_env",
    "localray.transport.discovery",
    "localray.transport.network",
)


def main() -> None:
    role, *descriptors = sys.argv[1:]
    del sys.argv[1:]
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The launching thread's mask is inherited.
    processes.make_stderr_lossy()
    roles: dict[str, Callable[..., None]] = {
        "dashboard": _dashboard,
        "head": _head,
        "fake_head": _fake_head,
        "jobs": _job_server,
        "node": _added_node,
        "member": _member,
        "worker": _worker,
    }
    numbers = list(map(int, descriptors))
    for fd in numbers:
        os.set_inheritable(fd, False)
    processes.run_and_exit(partial(roles[role], *numbers))


def _head(lifeline_fd: int, lock: int, listener_fd: int, *_: int) -> None:
    lifeline, listener = socket.socket(fileno=lifeline_fd), socket.socket(fileno=listener_fd)
    for module in _SHARED_IMPORTS:
        import_module(module)
    if not (launch := _await_launch(lifeline, lock)):
        return

    def node() -> None:
        lifeline.close()
        listener.close()
        for fd in (lock, *launch.control_listeners, *launch.job_listeners):
            os.close(fd)
        os.setsid()
        _node(launch)

    node_pid = processes.fork(node)
    for fd in launch.node_listeners:
        os.close(fd)

    from localray.control.process import ControlProcess

    _end_loading()
    ControlProcess(launch, directories.Directory(launch.directory, lock), node_pid).run(
        listener, lifeline
    )


def _fake_head(lifeline_fd: int, lock: int, listener_fd: int, fork_server_fd: int) -> None:
    """It loads the code of a node once, for all those that will be forked."""
    from localray.cluster import fork_server

    for module in ("node.process", "node.template", "worker.main"):
        import_module(f"localray.{module}")

    def serve() -> None:
        for fd in (lifeline_fd, lock, listener_fd):
            os.close(fd)
        fork_server.serve(socket.socket(fileno=fork_server_fd), _node)

    processes.fork(serve)
    os.close(fork_server_fd)
    _head(lifeline_fd, lock, listener_fd)


def _added_node(lifeline_fd: int) -> None:
    with socket.socket(fileno=lifeline_fd) as sock:
        launch = BlockingConnection(sock).receive()
    if isinstance(launch, Launch):
        _node(launch)


def _member(lifeline_fd: int, lock: int, *_: int) -> None:
    """A node that has a launcher and a directory of its own, as control does."""
    lifeline = socket.socket(fileno=lifeline_fd)
    if launch := _await_launch(lifeline, lock):
        _node(launch, directories.Directory(launch.directory, lock), lifeline)


def _await_launch(lifeline: socket.socket, lock: int) -> Launch | None:
    if isinstance(launch := BlockingConnection(lifeline).receive(), Launch):
        return launch
    os.close(lock)  # The launcher died, or changed its mind.
    directories.sweep(directories.socket_root())
    return None


def _node(
    launch: Launch,
    directory: directories.Directory | None = None,
    lifeline: socket.socket | None = None,
) -> None:
    orders, orders_end = socket.socketpair()
    pipes, pipes_end = socket.socketpair()

    def template() -> None:
        for sock in filter(None, (orders, pipes, lifeline)):
            sock.close()
        for fd in (*launch.node_listeners, *([directory.lock] if directory else ())):
            os.close(fd)

        from localray.node.template import Template
        from localray.transport import network
        from localray.worker.main import run_worker

        network.preload(launch.access)
        _end_loading()
        try:
            # What a task needs to submit others can wait until the first worker is under way.
            Template(orders_end, pipes_end, run_worker).run(partial(import_module, "localray.api"))
        finally:
            processes.kill_session(os.getsid(0), spare_self=True)
            if directory:  # No control on this host would clean up after a killed daemon.
                directories.wait_until_free(directory.path, timeout=1)
                directories.sweep(directories.socket_root(), launch.node.spill_root)

    template_pid = processes.fork(template)
    orders_end.close()
    pipes_end.close()

    from localray.node.process import DaemonProcess

    _end_loading()
    daemon = DaemonProcess(launch, directory, template_pid, orders, pipes)
    daemon.run(None if launch.detached else lifeline)


def _dashboard(lifeline_fd: int, listener_fd: int) -> None:
    from localray.dashboard.server import run_included

    _end_loading()
    run_included(socket.socket(fileno=lifeline_fd), socket.socket(fileno=listener_fd))


def _job_server(link_fd: int, *listener_fds: int) -> None:
    from localray.jobs import server

    _end_loading()
    server.run(socket.socket(fileno=link_fd), [socket.socket(fileno=fd) for fd in listener_fds])


def _worker(spec_fd: int) -> None:
    """A worker that needs an interpreter of its own."""
    from localray.worker.main import run_worker

    _end_loading()
    with open(spec_fd, "rb") as file:
        (message,) = Parser().feed(file.read())
    assert isinstance(message, StartWorker)
    run_worker(message.spec)


def _end_loading() -> None:
    """The collector is off from the interpreter's start, since imports make nothing to collect."""
    gc.freeze()  # Collections would otherwise write to, and so copy, the pages that forks share.
    gc.enable()
