"""A worker's life: join, serve tasks or one actor, and exit."""

import atexit
import os
import signal
import sys
from typing import NoReturn

from localray.client import current
from localray.client.client import Client
from localray.client.context import Context
from localray.core import runtime_env
from localray.rpc import sockets
from localray.rpc.connection import Connection
from localray.rpc.messages import BecomeActor, JoinAsWorker, Message
from localray.rpc.reactor import Reactor
from localray.rpc.specs import WorkerSpec
from localray.worker.actor import ActorServer
from localray.worker.execution import Executor
from localray.worker.mailbox import Mailbox
from localray.worker.output import Label
from localray.worker.tasks import TaskServer

_EXIT_TIMEOUT = 30  # Seconds for exit hooks.


def run_worker(spec: WorkerSpec) -> NoReturn:
    _enter_job(spec)
    label = Label()
    mailbox = Mailbox(spec.socket, sockets.connect(spec.control_socket))
    client = current.client = _join(spec)
    client.on_abandon.append(mailbox.abandon)
    executor = Executor(client)
    mailbox.orders.send((JoinAsWorker(spec.id, for_orders=True),))

    orders: list[Message] = []
    while not orders:
        orders = mailbox.read_orders()
    code: object = 0
    try:
        if isinstance(orders[0], BecomeActor):
            ActorServer(client, mailbox, executor, label, orders[0]).serve(orders[1:])
        else:
            TaskServer(client, mailbox, executor, label).serve(orders)
    except SystemExit as stop:
        code = stop.code
    _exit(client, mailbox, code)


def _enter_job(spec: WorkerSpec) -> None:
    try:
        os.chdir(spec.job.directory)
    except OSError as error:
        print(f"Cannot enter the driver's directory: {error}", file=sys.stderr)
    extra = runtime_env.variables(spec.env).get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:] = [*filter(None, extra), *map(os.fsdecode, spec.job.import_path)]
    sys.path_importer_cache.clear()  # The template's view of these directories may be old.


def _join(spec: WorkerSpec) -> Client:
    reactor = Reactor()
    control = Connection(reactor, sockets.connect(spec.control_socket))
    control.send(JoinAsWorker(spec.id, for_orders=False))
    context = Context(spec.id, spec.job_id, spec.job, spec.node, spec.cluster_address, spec.env)
    context.is_worker = True
    client = Client(reactor, control, context)
    client.on_lost = lambda: os._exit(1)
    client.start()
    return client


def _exit(client: Client, mailbox: Mailbox, code: object) -> NoReturn:
    """What the interpreter would do that users rely on, without its slow teardown."""
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_TIMEOUT)
        atexit._run_exitfuncs()
        if client is current.client:  # Not so in a child that user code has forked.
            client.objects.confirm()  # Values that others wait for must reach control.
            mailbox.finish_writing(_EXIT_TIMEOUT)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))
