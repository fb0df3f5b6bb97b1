"""Two hosts, made of network namespaces: what it costs to join one, call it and read from it.

They have a link to each other and to nothing else. The driver is on the head.

The sandbox keeps Ray on loopback, where it takes no second host. So its two nodes are those of
its `cluster_utils`. They talk TCP too, and are spared the link and the start of a command.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import wraps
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
def head_only(ray: Ray, store: int = SMALL_STORE) -> Iterator[Callable[[], object]]:
    """A connected cluster, and a function that returns once the far node has joined it."""
    if ray.__name__ == "ray":
        with cluster_of(ray, [0], store) as (cluster, _):
            shape = {"num_cpus": os.cpu_count(), "resources": {"far": 1}}
            yield lambda: cluster.add_node(**shape, object_store_memory=store)
        return
    with two_hosts() as (head, far):
        address = f"{head.ip}:{PORT}"
        start_node(head, store, "--head", f"--port={PORT}", "--num-cpus=0")
        with ray.init(address=address):
            yield lambda: start_node(far, store, f"--address={address}")


@host_workload("Hosts: a node joined", "ms", at_least={"ray": 10})
def host_join(ray: Ray, meter: Meter) -> float:
    with head_only(ray) as join:
        with meter.lap():
            join()
        check([node["Alive"] for node in ray.nodes()], [True, True])
    return 1000 * meter.seconds


def object_size(meter: Meter) -> int:
    return 8 * meter.scaled(10**9 // 8)


_SENDER = """
import socket, sys
data = b"x" * int(sys.argv[3])
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as sock:
    while sock.recv(1):
        sock.sendall(data)
"""


def raw_stream(_: Ray, meter: Meter) -> float:
    """From memory to warm memory, as an object goes."""
    size = object_size(meter)
    target = np.zeros(size, np.uint8)
    with two_hosts() as (head, far), socket.create_server((head.ip, PORT)) as listener:
        sender = far.popen(sys.executable, "-c", _SENDER, head.ip, str(PORT), str(size))
        with sender, listener.accept()[0] as sock:
            for lap in (Meter(meter.scale), *[meter] * LAPS):
                with lap.lap(size / 1e9):
                    sock.sendall(b".")
                    received = sock.recv_into(target, size, socket.MSG_WAITALL)
                check(received, size)
    return meter.rate


def measure_raw_stream(meter: Meter) -> float:
    with closing(Session(ENGINES["localray"], 1, meter.scale)) as session:
        return run_in(session, raw_stream.__name__)


@host_workload(
    "Hosts: a 1 GB array moved",
    "GB/s",
    at_least={"reference": 0.7},
    reference=Reference("raw TCP", measure_raw_stream),
)
def host_transfer(ray: Ray, meter: Meter) -> float:
    size = object_size(meter)
    make = ray.remote(**FAR)(lambda value: np.full(size // 8, value, np.int64))

    def move(value: int, meter: Meter) -> None:
        ref = make.remote(value)
        ray.wait([ref], fetch_local=False, timeout=PATIENCE)
        with meter.lap(size / 1e9):
            moved = ray.get(ref, timeout=PATIENCE)
        check((moved.nbytes, moved.min(), moved.max()), (size, value, value))

    with head_only(ray, store=SMALL_STORE + 2 * size) as join:
        join()
        for value, lap in enumerate((*[Meter(meter.scale)] * 3, *[meter] * LAPS)):
            move(value, lap)  # The first ones warm both stores' memory.
    return meter.rate


def from_afar(name: str, local: Workload) -> Workload:
    """A one-host workload with all its calls sent to the far host, and itself as the yardstick."""

    def measure(ray: Ray, meter: Meter) -> float:
        pinned = SimpleNamespace(remote=lambda code: ray.remote(**FAR)(code), get=ray.get)
        with head_only(ray) as join:
            join()
            local.measure(pinned, Meter(meter.scale * WARM_UP_SCALE))
            return local.measure(pinned, meter)

    def on_one_host(meter: Meter) -> float:
        with closing(Session(ENGINES["localray"], None, meter.scale)) as session:
            return session.measure(local)

    measure.__name__ = name
    return host_workload(
        f"Hosts: {local.title[0].lower()}{local.title[1:]}",
        local.unit,
        at_least={"ray": 5, "reference": 0.5},
        reference=Reference("one host", on_one_host),
    )(measure)


host_task_round_trip = from_afar("host_task_round_trip", tasks.task_round_trip)
host_task_burst = from_afar("host_task_burst", tasks.task_burst)
host_actor_round_trip = from_afar("host_actor_round_trip", actors.actor_round_trip)
host_actor_burst = from_afar("host_actor_burst", actors.actor_burst)
