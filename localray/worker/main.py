"""A worker's life: join, serve tasks or one actor, and exit."""

import sys
from contextlib import suppress
from functools import partial

import msgspec

from localray.client import current, owners
from localray.client.client import Client
from localray.client.context import Context
from localray.core import shortages, system
from localray.protocol.messages import (
    BecomeActor,
    Dismissed,
    JoinAsWorker,
    KeyValueGet,
    Message,
    Response,
)
from localray.protocol.receipts import ReceiptFile
from localray.protocol.specs import JOBS, Access, JobSpec, WorkerSpec
from localray.transport import discovery, network
from localray.transport.reactor import Reactor
from localray.worker.actor import ActorServer
from localray.worker.execution import Executor
from localray.worker.mailbox import Mailbox
from localray.worker.process import EXIT_TIMEOUT, OwnProcess, Process
from localray.worker.tasks import NotingTaskServer, TaskServer


def run_worker(spec: WorkerSpec, process: Process | None = None) -> None:
    process = process or OwnProcess(spec)
    give_up = partial(process.exit, 1)
    access = discovery.read_access(spec.node.directory)
    network.preload(access)
    orders_socket = network.open_socket(access, access.control)
    mailbox = Mailbox(spec.socket, orders_socket, give_up, takes_handovers=bool(access.token))
    mailbox.accept_handed_over = partial(network.accept_handed_over, access)
    process.on_end(mailbox.cut_off, then=mailbox.close)
    job = _read_job(spec, mailbox)
    process.prepare(job, mailbox, access)

    receipts = _open_receipts(spec, process)
    client = _join(spec, access, job)
    client.control.on_lost = give_up
    client.on_abandon.append(mailbox.close)
    executor = Executor(client, process)
    try:
        client.start()
    except RuntimeError as error:  # At the process limit. Control knows what to do.
        print(f"A new worker gave up. {shortages.explain(error)}.", file=sys.stderr)
        return give_up()
    process.enter(client)
    mailbox.orders.send((JoinAsWorker(spec.id, for_orders=True),))

    orders = _await_orders(mailbox)
    code: object = 0
    try:
        if isinstance(orders[0], BecomeActor):
            mailbox.refuse_when_full()
            ActorServer(client, mailbox, executor, process, orders[0]).serve(orders[1:])
        else:
            server = partial(NotingTaskServer, receipts) if receipts else TaskServer
            server(client, mailbox, executor, process.label).serve(orders)
    except SystemExit as stop:
        code = stop.code
    _exit(process, client, mailbox, code)


def _open_receipts(spec: WorkerSpec, process: Process) -> ReceiptFile | None:
    """Without the file, as on a full disk, a task that we never read may spend an attempt."""
    if not system.LINUX and isinstance(process, OwnProcess):
        with suppress(OSError):
            return ReceiptFile(spec.socket)
    return None


def _await_orders(mailbox: Mailbox) -> list[Message]:
    while not (orders := mailbox.read_orders()):
        pass
    return orders


def _read_job(spec: WorkerSpec, mailbox: Mailbox) -> JobSpec:
    mailbox.orders.send((KeyValueGet(JOBS, spec.job_id, token=1),))
    (answer,) = _await_orders(mailbox)
    if isinstance(answer, Dismissed):
        raise SystemExit(f"A new worker gave up. {answer.text}")
    assert isinstance(answer, Response)
    return msgspec.msgpack.decode(answer.body, type=JobSpec)


def _join(spec: WorkerSpec, access: Access, job: JobSpec) -> Client:
    reactor = Reactor()
    control = network.connect(access, reactor, access.control)
    control.send(JoinAsWorker(spec.id, for_orders=False))
    context = Context(spec.id, spec.job_id, job, spec.node, access, spec.config, spec.env)
    context.is_worker, context.gpus = True, spec.gpus
    owners.connect_refs()
    return Client(reactor, control, context)


def _exit(process: Process, client: Client, mailbox: Mailbox, code: object) -> None:
    """What the interpreter would do that users rely on, without its slow teardown."""
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        process.run_exit_hooks()
        if client is current.client:  # Not so in a child that user code has forked.
            client.reactor.call_soon(client.history.flush)
            if client.context.config.enable_metrics_collection:
                client.reactor.call_soon(client.depositor.flush)
            client.objects.confirm()  # Values that others wait for must reach control.
            mailbox.finish_writing(EXIT_TIMEOUT)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        process.exit(code if isinstance(code, int) else int(code is not None))
