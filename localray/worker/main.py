"""A worker's life: join, serve tasks or one actor, and exit."""

import atexit
import importlib
import os
import pickle
import signal
import sys
from typing import Any, NoReturn

import msgspec

from localray.client import current
from localray.client.client import Client
from localray.client.context import Context
from localray.cluster import discovery
from localray.core import paths, runtime_env
from localray.rpc import network, stacks
from localray.rpc.messages import BecomeActor, JoinAsWorker, KeyValueGet, Message, Response
from localray.rpc.reactor import Reactor
from localray.rpc.specs import JOBS, Access, JobSpec, WorkerSpec
from localray.worker.actor import ActorServer
from localray.worker.execution import Executor
from localray.worker.mailbox import Mailbox
from localray.worker.output import Label
from localray.worker.tasks import TaskServer

_EXIT_TIMEOUT = 30  # Seconds for exit hooks.


def run_worker(spec: WorkerSpec) -> NoReturn:
    label = Label()
    stacks.dump_on_signal(stacks.dump_path(spec.node.directory, spec.id))
    access = discovery.read_access(spec.node.directory)
    orders_socket = network.open_socket(access, access.control)
    mailbox = Mailbox(spec.socket, orders_socket, has_door=bool(access.token))
    job = _read_job(spec, mailbox)
    job_path = paths.for_worker(job.import_path, is_with_driver=job.host == access.host)
    runtime_env.set_import_path(spec.env, job_path)
    sys.path_importer_cache.clear()  # The template's view of these directories may be old.
    if job.project and job.host != access.host and not runtime_env.sources(spec.env):
        importlib.import_module("localray.worker.project").install(job.project, access)

    client = current.client = _join(spec, access, job)
    client.on_abandon.append(mailbox.abandon)
    executor = Executor(client)
    if job.logging:
        importlib.import_module("localray.client.logging_config").apply(job.logging)
    if hook := runtime_env.parse(spec.env).get(runtime_env.HOOK):
        label.set(runtime_env.HOOK)
        _load_hook(hook)()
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


def _read_job(spec: WorkerSpec, mailbox: Mailbox) -> JobSpec:
    mailbox.orders.send((KeyValueGet(JOBS, spec.job_id, token=1),))
    answer = mailbox.orders.receive()
    if not isinstance(answer, Response):
        os._exit(1)  # The cluster is gone.
    return msgspec.msgpack.decode(answer.body, type=JobSpec)


def _load_hook(hook: str) -> Any:
    if hook.startswith(runtime_env.PICKLED):
        return pickle.loads(bytes.fromhex(hook.removeprefix(runtime_env.PICKLED)))
    module, _, name = hook.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _join(spec: WorkerSpec, access: Access, job: JobSpec) -> Client:
    reactor = Reactor()
    control = network.connect(access, reactor, access.control)
    control.send(JoinAsWorker(spec.id, for_orders=False))
    context = Context(spec.id, spec.job_id, job, spec.node, access, spec.config, spec.env)
    context.is_worker, context.gpus = True, spec.gpus
    client = Client(reactor, control, context)
    client.on_lost = lambda: os._exit(1)
    try:
        client.start()
    except RuntimeError as error:  # At the process limit. Control knows what to do.
        print(f"A new worker gave up: {error}.", file=sys.stderr)
        os._exit(1)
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
            client.reactor.call_soon(client.history.flush)
            client.objects.confirm()  # Values that others wait for must reach control.
            mailbox.finish_writing(_EXIT_TIMEOUT)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))
