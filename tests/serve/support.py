"""Clients that show exactly what a connection has seen, and ways to look at an application."""

import asyncio
import contextlib
import datetime
import http.client
import socket
import ssl
import threading
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import localray as ray
from localray import serve
from tests.support import PATIENCE, wait_until

HOT = 40  # Requests after which a replica keeps a connection.


def start(http=None, **init):
    """A runtime with Serve. It listens only if it is given HTTP options, even empty ones."""
    if not ray.is_initialized():
        ray.init("local", **{"num_cpus": 16, **init})
    serve.start(http_options={"host": None} if http is None else {"port": 0, **http})
    return None if http is None else serve.get_url()


def write_certificate(directory):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now, now + datetime.timedelta(1)
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (directory / "key").write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    (directory / "cert").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return {"ssl_keyfile": str(directory / "key"), "ssl_certfile": str(directory / "cert")}


def trusting():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def dial(url):
    parts = urlsplit(url)
    sock = socket.create_connection((parts.hostname, parts.port), timeout=PATIENCE)
    return trusting().wrap_socket(sock) if parts.scheme == "https" else sock


class Client(contextlib.AbstractContextManager):
    """One connection. It never reconnects or retries, so nothing that Serve drops is hidden."""

    def __init__(self, url):
        self._connection = http.client.HTTPConnection("serve")
        self._connection.auto_open = False
        self._connection.sock = self.sock = dial(url)

    def __exit__(self, *_):
        self._connection.close()

    def send(self, path="/", body=None, headers=None):
        self._connection.request("GET" if body is None else "POST", path, body, headers or {})

    def response(self):
        return self._connection.getresponse()

    def answer(self):
        response = self.response()
        response.body = response.read()
        return response

    def ask(self, *args, **kwargs):
        self.send(*args, **kwargs)
        return self.answer()

    def text(self, *args, **kwargs):
        response = self.ask(*args, **kwargs)
        assert response.status == 200, response.body
        return response.body.decode()


def fetch(url, *args, **kwargs):
    with Client(url) as client:
        return client.ask(*args, **kwargs)


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(2**16), b""))


class Load(contextlib.AbstractContextManager):
    """Threads that repeat a request. `new_asker` gives each a context manager of a function."""

    def __init__(self, new_asker, threads=3):
        self.answers, self.errors = [], []
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=[new_asker]) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def wait_for(self, answer=None, count=100):
        start = len(self.answers)

        def is_enough():
            found = [each for each in self.answers[start:] if answer in (None, each)]
            return len(found) >= count or len(self.errors) == len(self._threads)

        wait_until(is_enough, f"{count} more answers have come")

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self, new_asker):
        try:
            with new_asker() as ask:
                while not self._stop.wait(0.002):
                    self.answers.append(ask())
        except Exception as error:
            self.errors.append(error)


def http_load(url, path="/"):
    @contextlib.contextmanager
    def new_asker():
        with Client(url) as client:
            yield lambda: client.text(path)

    return Load(new_asker)


def handle_load(handle):
    return Load(lambda: contextlib.nullcontext(lambda: handle.remote().result(timeout_s=PATIENCE)))


def replica_states(deployment, app="default"):
    return serve.status().applications[app].deployments[deployment].replica_states


def wait_for_replicas(deployment, count):
    wanted = {"RUNNING": count} if count else {}
    wait_until(lambda: replica_states(deployment) == wanted, f"{deployment} has {count} replicas")


async def pass_through(gate):
    """As `Gate.pass_through`, but it can be cancelled."""
    gate.arrive()
    while not (gate._directory / "open").exists():
        await asyncio.sleep(0.005)
