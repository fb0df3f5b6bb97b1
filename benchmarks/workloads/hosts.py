"""Two hosts, made of network namespaces: what it costs to join one, call it and read from it.

They have a link to each other and to nothing else. The driver is on the head.

The sandbox keeps Ray on loopback, where it takes no second host. So its two nodes are those of
its `cluster_utils`. They talk TCP too, and are spared the link and the start of a command.

Ray does not encrypt. So calls and transfers have two rows: one with TLS turned off, and one with
TLS, as localray comes.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.driver import WARM_UP_SCALE
from benchmarks.engines import ENGINES, ROOT
from benchmarks.session import Session
from benchmarks.workload import Meter, Ray, Reference, Workload, check
from benchmarks.workloads import actors, tasks
from benchmarks.workloads.cluster import NO_CLUSTERS, PATIENCE, SMALL_STORE, cluster_of

if TYPE_CHECKING:
    from tests.hosts.lab import Host

PORT = 6379
FAR = {"resources": {"far": 0.001}}
LAPS = 3

Measure = Callable[[Ray, Meter], float]


def host_workload(title: str, unit: str, **fields: Any) -> Callable[[Measure], Workload]:
    """Like `workload`, for a function that builds hosts in a fresh interpreter."""

    def declare(measure: Measure) -> Workload:
        @wraps(measure)
        def probe(session: Session) -> float:
            return run_in(session, f"{measure.__name__}.measure.__wrapped__")

        return Workload(probe, title, unit, skip=NO_CLUSTERS, cpus=1, probe=True, **fields)

    return declare


def run_in(session: Session, function: str) -> float:
    source = (
        f"import {session.engine.api} as ray, {session.engine.api}.cluster_utils\n"
        f"import {__name__} as hosts\n"
        f"print('figure:', hosts.{function}(ray, hosts.Meter({session.scale})))"
    )
    return float(session.run_python(source).partition("figure:")[2].split()[0])


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """This process moves to the first."""
    from tests.hosts.lab import Lab, need_namespaces

    need_namespaces()
    with TemporaryDirectory(prefix="h", dir="/tmp") as root, closing(Lab(Path(root, "l"))) as lab:
        head, far = lab.host("head"), lab.host("far")
        head.enter()
        os.environ["PYTHONPATH"] = str(ROOT)
        yield head, far


def start_node(host: Host, store: int, *options: str) -> None:
    shape = (f"--resources={json.dumps({host.name: 1})}", f"--object-store-memory={store}")
    host.localray("start", f"--node-ip-address={host.ip}", *shape, *options)


@contextmanager
def head_only(ray: Ray, store: int = SMALL_STORE, *, tls: bool) -> Iterator[Callable[[], object]]:
    """A connected cluster, and a function that returns once the far node has joined it."""
    if ray.__name__ == "ray":
        with cluster_of(ray, [0], store) as (cluster, _):
            shape = {"num_cpus": os.cpu_count(), "resources": {"far": 1}}
            yield lambda: cluster.add_node(**shape, object_store_memory=store)
        return
    os.environ["LOCALRAY_TLS"] = str(int(tls))
    with two_hosts() as (head, far):
        address = f"{head.ip}:{PORT}"
        start_node(head, store, "--head", f"--port={PORT}", "--num-cpus=0")
        with ray.init(address=address):
            yield lambda: start_node(far, store, f"--address={address}")


@host_workload("Hosts: a node joined", "ms")
def host_join(ray: Ray, meter: Meter) -> float:
    with head_only(ray, tls=True) as join:
        with meter.lap():
            join()
        check([node["Alive"] for node in ray.nodes()], [True, True])
    return 1000 * meter.seconds


def object_size(meter: Meter) -> int:
    return 8 * meter.scaled(10**9 // 8)


_SENDER = """
import socket, ssl, sys
data = b"x" * int(sys.argv[3])
sock = socket.create_connection((sys.argv[1], int(sys.argv[2])))
if authority := sys.argv[4]:
    context = ssl.create_default_context(cadata=authority)
    sock = context.wrap_socket(sock, server_hostname=sys.argv[1])
with sock:
    while sock.recv(1):
        sock.sendall(data)
"""


def bare_stream(meter: Meter, *, tls: bool) -> float:
    """From memory to warm memory, as an object goes. The TLS socket is the standard library's."""
    from localray.transport import certificates

    size, token = object_size(meter), os.urandom(32)
    target = np.zeros(size, np.uint8).data
    authority = certificates.authority(token) if tls else ""
    with two_hosts() as (head, far), socket.create_server((head.ip, PORT)) as listener:
        sender = far.popen(sys.executable, "-c", _SENDER, head.ip, str(PORT), str(size), authority)
        sock, flags = listener.accept()[0], 0 if tls else socket.MSG_WAITALL
        if tls:
            sock = certificates.https_server(token, [head.ip]).wrap_socket(sock, server_side=True)
        with sender, sock:
            for lap in (Meter(meter.scale), *[meter] * LAPS):
                with lap.lap(size / 1e9):
                    sock.sendall(b".")
                    received = 0
                    while received < size and (
                        count := sock.recv_into(target[received:], 0, flags)
                    ):
                        received += count
                check(received, size)
    return meter.rate


def raw_stream(_: Ray, meter: Meter) -> float:
    return bare_stream(meter, tls=False)


def tls_stream(_: Ray, meter: Meter) -> float:
    return bare_stream(meter, tls=True)


def measure_apart(function: str, meter: Meter) -> float:
    with closing(Session(ENGINES["localray"], 1, meter.scale)) as session:
        return run_in(session, function)


@host_workload(
    "Hosts: a 1 GB array moved",
    "GB/s",
    reference=Reference("raw TCP", partial(measure_apart, raw_stream.__name__)),
)
def host_transfer(ray: Ray, meter: Meter) -> float:
    return transfer(ray, meter, tls=False)


@host_workload(
    "Hosts, with TLS: a 1 GB array moved",
    "GB/s",
    reference=Reference("a bare TLS socket", partial(measure_apart, tls_stream.__name__)),
)
def host_tls_transfer(ray: Ray, meter: Meter) -> float:
    return transfer(ray, meter, tls=True)


def transfer(ray: Ray, meter: Meter, *, tls: bool) -> float:
    size = object_size(meter)
    make = ray.remote(**FAR)(lambda value: np.full(size // 8, value, np.int64))

    def move(value: int, meter: Meter) -> None:
        ref = make.remote(value)
        ray.wait([ref], fetch_local=False, timeout=PATIENCE)
        with meter.lap(size / 1e9):
            moved = ray.get(ref, timeout=PATIENCE)
        check((moved.nbytes, moved.min(), moved.max()), (size, value, value))

    with head_only(ray, store=SMALL_STORE + 2 * size, tls=tls) as join:
        join()
        for value, lap in enumerate((*[Meter(meter.scale)] * 3, *[meter] * LAPS)):
            move(value, lap)  # The first ones warm both stores' memory.
    return meter.rate


def from_afar(name: str, local: Workload) -> tuple[Workload, Workload]:
    """A one-host workload with all its calls sent to the far host, without TLS and with it.

    The yardstick of the first is the workload itself, and that of the second is the first.
    """

    def row(name: str, heading: str, *, tls: bool, **fields: Any) -> Workload:
        def measure(ray: Ray, meter: Meter) -> float:
            pinned = SimpleNamespace(remote=lambda code: ray.remote(**FAR)(code), get=ray.get)
            with head_only(ray, tls=tls) as join:
                join()
                local.measure(pinned, Meter(meter.scale * WARM_UP_SCALE))
                return local.measure(pinned, meter)

        measure.__name__ = name
        title = f"{heading}: {local.title[0].lower()}{local.title[1:]}"
        return host_workload(title, local.unit, **fields)(measure)

    def on_one_host(meter: Meter) -> float:
        with closing(Session(ENGINES["localray"], None, meter.scale)) as session:
            return session.measure(local)

    one_host = Reference("one host", on_one_host)
    no_tls = Reference("no TLS", partial(measure_apart, f"host_{name}.measure.__wrapped__"))
    return (
        row(f"host_{name}", "Hosts", tls=False, reference=one_host),
        row(f"host_tls_{name}", "Hosts, with TLS", tls=True, reference=no_tls),
    )


host_task_round_trip, host_tls_task_round_trip = from_afar("task_round_trip", tasks.task_round_trip)
host_task_burst, host_tls_task_burst = from_afar("task_burst", tasks.task_burst)
host_actor_round_trip, host_tls_actor_round_trip = from_afar(
    "actor_round_trip", actors.actor_round_trip
)
host_actor_burst, host_tls_actor_burst = from_afar("actor_burst", actors.actor_burst)
