"""What the tests of jobs share."""

import http.client
import re
import shlex
import socket
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from localray.cluster.admin import Admin
from localray.job_submission import JobStatus
from localray.protocol.messages import Inspect
from localray.protocol.specs import JOB_SERVER
from tests import commands
from tests.cli.test_cli import START, localray
from tests.support import PATIENCE, wait_until


def finished(client, id):
    """The details and the log of a job, once it has ended."""
    log = "".join(client._channel.read_log(id, follow=True))
    return client.get_job_info(id), log


def run(client, entrypoint, **options):
    return finished(client, client.submit_job(entrypoint=entrypoint, **options))


def wait_for_status(client, id, status):
    wait_until(lambda: client.get_job_status(id) == status, f"{id} is {status}")


def wait_for_lines(client, id, count=1):
    def lines():
        log = client.get_job_logs(id)
        return log.count("\n") >= count and log.splitlines()

    return wait_until(lines, f"{id} has printed {count} lines")


def until_exists(path):
    """Shell text that waits for a file."""
    return f"until [ -e {shlex.quote(str(path))} ]; do sleep 0.05; done"


def start_sleeper(client, **options):
    """A running job, and the pid of its entrypoint."""
    id = client.submit_job(entrypoint="echo $$; exec sleep 1000", **options)
    (pid,) = wait_for_lines(client, id)
    assert client.get_job_status(id) == JobStatus.RUNNING
    return id, int(pid)


def job_server(address):
    with Admin(address) as admin:
        rows = admin.ask(Inspect("jobs"))
    running = [row["pid"] for row in rows if row["namespace"] == JOB_SERVER and row["is_running"]]
    return psutil.Process(*running) if running else None


class Head(NamedTuple):
    address: str
    output: str

    @property
    def url(self):
        return re.search(r"Jobs API is at (http://\S+)\.", self.output)[1]

    @property
    def tls_url(self):
        return re.search(r"Jobs API is at (https://\S+)\.", self.output)[1]


@contextmanager
def started_head(*options, **variables):
    output = localray(*START, *options, **variables)
    head = Head(re.search(r"Started a cluster at (\S+)", output)[1], output)
    try:
        yield head
    finally:
        with suppress(ConnectionError), Admin(head.address) as admin:
            admin.stop_cluster()


def key_header():
    return {"Authorization": f"Bearer {commands.run('job', 'key').strip()}"}


def request(url, method, path, body=None, headers=(), context=None):
    """The status and the text of the answer."""
    place = url.partition("://")[2]
    if context:
        connection = http.client.HTTPSConnection(place, timeout=PATIENCE, context=context)
    else:
        connection = http.client.HTTPConnection(place, timeout=PATIENCE)
    with closing(connection):
        connection.request(method, path, body, dict(headers))
        with connection.getresponse() as response:
            return response.status, response.read().decode()


def everything_in(path):
    """The bytes of a database, with its write-ahead log."""
    return b"".join(file.read_bytes() for file in Path(path).parent.glob(f"{Path(path).name}*"))


@contextmanager
def relay(url, drops):
    """A way to the server that loses the answer to each request for which `drops` is true."""
    port = int(url.rpartition(":")[2])

    def carry(listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client, client.makefile("rb") as reader:
                    sent = b"".join(iter(reader.readline, b"\r\n")) + b"\r\n"
                    length = re.search(rb"Content-Length: (\d+)", sent)
                    sent += reader.read(int(length[1]) if length else 0)
                    with socket.create_connection(("127.0.0.1", port)) as server:
                        server.sendall(sent)
                        server.shutdown(socket.SHUT_WR)
                        answer = b"".join(iter(lambda: server.recv(2**16), b""))
                    if not drops(sent):
                        client.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=carry, args=(listener,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
