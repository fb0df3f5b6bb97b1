"""The job server's process, which control starts. To the cluster it is a driver like any other."""

from __future__ import annotations

import os
import signal
import socket
import sqlite3
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from localray.client.client import Client
from localray.core import shortages, system
from localray.driver import access, session, submitted
from localray.jobs import history
from localray.jobs.manager import Manager
from localray.jobs.packages import Packages
from localray.jobs.routes import Routes, refusal
from localray.protocol import addresses
from localray.protocol.messages import JobAnswer, JobCall, Response
from localray.protocol.specs import JOB_SERVER
from localray.transport.blocking import BlockingConnection

_DIED = "The head died"


def run(link: socket.socket, listeners: list[socket.socket]) -> None:
    system.raise_descriptor_limit()
    os.environ.pop(submitted.CONFIG, None)  # The cluster itself may have been started by a job.
    session.init(os.environ["RAY_ADDRESS"], namespace=JOB_SERVER, log_to_driver=False)
    JobServer(access.running(), link).serve(listeners)


class JobServer:
    def __init__(self, client: Client, link: socket.socket) -> None:
        self._client = client
        self._link = BlockingConnection(link)
        self._sending = threading.Lock()
        self._opening = threading.Lock()
        self._manager: Manager | None = None
        self._routes: Routes | None = None

    def serve(self, listeners: list[socket.socket]) -> NoReturn:
        control = self._client.control
        self._end_on_sigterm()
        control.on_failure.append(lambda _: self._spawn(self._end, _DIED))
        control.on_membership.append(self._check_own_node)
        for listener in listeners:
            self._spawn(self._serve_http, listener)
        while (batch := self._link.read()) is not None:
            for call in batch:
                assert isinstance(call, JobCall)
                try:
                    self._spawn(self._answer, call)
                except RuntimeError as error:
                    self._reply(call, refusal(503, f"{shortages.explain(error)}."))
        self._end(_DIED)

    def _end_on_sigterm(self) -> None:
        """A handler would never run if the signal came just before the main thread blocks."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGTERM, lambda *_: None)

        def watch() -> None:
            while signal.SIGTERM not in os.read(reader, 64):
                pass
            self._end("The cluster was stopped")

        self._spawn(watch)

    def _answer(self, call: JobCall) -> None:
        try:
            routes = self._open()
        except (OSError, sqlite3.Error) as error:
            reason = (
                f"The history of jobs in {self._history_path()} cannot be used: {error}. Move it "
                f"away, or start the head with another path in {history.VARIABLE}."
            )
            self._reply(call, refusal(500, reason))
        else:
            self._reply(call, routes.answer(call))

    def _reply(self, call: JobCall, answer: JobAnswer) -> None:
        with self._sending:
            self._link.send([Response(call.token, answer)])

    def _open(self) -> Routes:
        """If this fails, the next request tries again, so the user can mend the cause."""
        with self._opening:
            if not self._routes:
                address = self._client.context.address
                packages = Packages(self._directory() / "job-packages", self._client)
                records = history.History(self._history_path(), address)
                self._manager = Manager(self._client, records, packages)
                self._spawn(self._manager.keep_time)
                self._routes = Routes(self._manager, packages, f"session_{address}")
            return self._routes

    def _directory(self) -> Path:
        return Path(os.fsdecode(self._client.context.access.control.path)).parent

    def _history_path(self) -> str:
        if given := os.environ.get(history.VARIABLE):
            return os.path.abspath(os.path.expanduser(given))
        if self._client.context.access.token:
            return history.usual_path()
        return str(self._directory() / "jobs.sqlite")  # A private runtime leaves nothing behind.

    def _serve_http(self, listener: socket.socket) -> None:
        from localray.jobs import rest

        access, tls = self._client.context.access, None
        descriptor, _, host = os.environ.get(addresses.JOBS_TLS, "").partition(" ")
        if descriptor == str(listener.fileno()):
            from localray.transport import certificates

            tls = certificates.https_server(access.token, _own_names(host, access.ip))
        assert tls or listener.getsockname()[0] == addresses.LOCAL_IP, "HTTP stays on loopback"
        listener.setblocking(False)
        rest.serve(listener, access.address, access.token, tls)

    def _check_own_node(self) -> None:
        if self._client.control.own_node_failure():
            self._spawn(self._end, "The head's node died")

    def _spawn(self, function: Callable[..., object], *args: object) -> None:
        def run() -> None:
            try:
                function(*args)
            except Exception:  # Some request would never be answered. Control starts a new server.
                traceback.print_exc()
                self._end("The job server crashed")

        threading.Thread(target=run, daemon=True).start()

    def _end(self, cause: str) -> NoReturn:
        try:
            self._opening.acquire()
            if self._manager:
                self._manager.abandon(cause)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)


def _own_names(host: str, ip: str) -> list[str]:
    """What a client may have in its URL."""
    import psutil

    name = socket.gethostname()
    names = [host, ip, name, name.partition(".")[0], "localhost", "127.0.0.1"]
    with suppress(OSError):
        entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
        names += [entry.address for entry in entries if entry.family == socket.AF_INET]
    return [name for name in dict.fromkeys(names) if name and name.isascii()]
