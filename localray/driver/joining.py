"""Connects a driver to control."""

from __future__ import annotations

import os
import socket
import sys
from typing import TYPE_CHECKING

from localray.core import system
from localray.core.ids import WorkerID
from localray.core.text import printable
from localray.driver.wishes import Wishes
from localray.protocol.messages import Dismissed, JoinAsDriver, Message, Welcome
from localray.protocol.specs import Access, JobSpec
from localray.protocol.wire import ProtocolError
from localray.shipping import runtime_env
from localray.transport import network
from localray.transport.connection import Connection
from localray.transport.reactor import Reactor

if TYPE_CHECKING:
    from localray.client.client import Client


def _job_spec(wishes: Wishes, access: Access) -> JobSpec:
    namespace = wishes.namespace
    if namespace is None:
        digits = os.urandom(16).hex()  # Shaped like a UUID, as in Ray.
        namespace = "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))
    directory = system.working_directory()
    path = list(map(os.fsencode, (*wishes.search_path, *system.import_path())))
    entrypoint = printable(" ".join(sys.orig_argv)[:500])
    return JobSpec(
        namespace,
        wishes.env,
        directory,
        path,
        os.getpid(),
        entrypoint,
        access.host,
        access.ip,
        wishes.actor_lifetime,
        wishes.logging,
        wishes.coverage,
        submission=wishes.submission,
        secrets=wishes.secrets,
    )


def join(access: Access, sock: socket.socket, wishes: Wishes, timeout: float) -> Client:
    """Takes over a socket to control."""
    address, job = access.address, _job_spec(wishes, access)
    shipment = None
    if access.token and not runtime_env.sources(job.env):  # Other hosts may join at any time.
        from localray.driver.project import ProjectShipment

        shipment = ProjectShipment(job.import_path)
        job.project = shipment.project
    reactor = Reactor()
    try:
        early: list[Message] = []  # What comes in the same read as the welcome.
        control = network.adopt(access, reactor, sock)
        control.on_message = early.append

        # Imported only now, while a new cluster's own interpreter is starting.
        from localray.client import owners, portability
        from localray.client.client import Client
        from localray.client.context import Context

        id = os.urandom(WorkerID.size())
        welcome = _greet(reactor, control, JoinAsDriver(id, job, wishes.wants_output), timeout)
        if welcome is None:
            raise ConnectionError(_why_not_welcomed(address, control, early, timeout))
        access.control.host, access.patience = welcome.head_host, welcome.config.cutoff
        access.is_relayed = access.host != welcome.node.host == welcome.head_host
        control.set_patience(access.patience)
        context = Context(id, welcome.job_id, job, welcome.node, access, welcome.config, job.env)
        client = Client(reactor, control, context)
        owners.connect_refs()
        portability.listen(client)
        client.control.set_living(welcome.living)
        for message in early:
            control.on_message(message)
        client.start()
    except BaseException:
        reactor.abandon()
        raise
    if shipment:
        shipment.deliver(client)
    return client


def _why_not_welcomed(
    address: str, control: Connection, received: list[Message], timeout: float
) -> str:
    for message in received:
        if isinstance(message, Dismissed):
            return message.text
    if isinstance(control.error, ProtocolError):
        return str(control.error)
    if control.closed:
        return f"The cluster at {address} ended."
    return (
        f"The cluster at {address} did not answer within {timeout:g} seconds. Its head may be "
        "stopped: see its log."
    )


def _greet(
    reactor: Reactor, control: Connection, hello: JoinAsDriver, timeout: float
) -> Welcome | None:
    """Run the reactor on this thread until there is an answer: the client needs it to exist."""
    answers: list[Welcome] = []

    def give_up() -> None:
        if not answers:
            reactor.stop()

    def on_welcome(welcome: Welcome) -> None:
        answers.append(welcome)
        reactor.stop()

    control.request(hello, on_welcome, give_up)
    reactor.call_later(timeout, give_up)
    reactor.run()
    reactor.stopped, reactor.thread_id = False, None
    return answers[0] if answers else None
