"""Two hosts, made of network namespaces: what it costs to join one, call it and read from it.

They have a link to each other and to nothing else. The driver is on the head.

Ray refuses a second host under the sandbox's setting that keeps it on loopback. Without that, it
asks for a route to a public DNS server and looks up its host's name, which both fail in these
namespaces. So it takes part only with BENCHMARK_RAY_ON_LINK=1.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import time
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
from benchmarks.workloads.cluster import NO_CLUSTERS, PATIENCE, SMALL_STORE

if TYPE_CHECKING:
    from tests.hosts.lab import Host

PORT = 6379
FAR = {"resources": {"far": 0.001}}
LAPS = 3
RAY_ON_LINK = os.environ.get("BENCHMARK_RAY_ON_LINK") == "1"
SKIP = NO_CLUSTERS if RAY_ON_LINK else NO_CLUSTERS | {"ray"}

Measure = Callable[[Ray, Meter], float]


def host_workload(title: str, unit: str, **fields: Any) -> Callable[[Measure], Workload]:
    """Like `workload`, for a function that builds hosts in a fresh interpreter."""

    def declare(measure: Measure) -> Workload:
        @wraps(measure)
        def probe(session: Session) -> float:
            return run_in(session, f"{measure.__name__}.measure.__wrapped__")

        settings = {"skip": SKIP, "cpus": 1, "probe": True, "on_request": True}
        return Workload(probe, title, unit, **settings, **fields)

    return declare


def run_in(session: Session, function: str) -> float:
    source = (
        f"import {session.engine.api} as ray, {__name__} as hosts\n"
        f"print('figure:', hosts.{function}(ray, hosts.Meter({session.scale})))"
    )
    return float(session.run_python(source).partition("figure:")[2].split()[0])


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """This process moves to the first."""
    from tests.hosts.lab import Lab, need_namespaces

    need_namespaces()
    # Short, because Ray puts its sockets in here.
    with TemporaryDirectory(prefix="h", dir="/tmp") as root, closing(Lab(Path(root, "l"))) as lab:
        head, far = lab.host("head"), lab.host("far")
        head.enter()
        os.environ.update(PYTHONPATH=str(ROOT), RAY_AUTH_TOKEN=os.urandom(32).hex())
        if RAY_ON_LINK:
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        yield head, far


def start_node(ray: Ray, host: Host, *options: str, store: int = SMALL_STORE) -> None:
    command = Path(sys.executable).with_name(ray.__name__)
    shape = (f"--resources={json.dumps({host.name: 1})}", f"--object-store-memory={store}")
    host.run(command, "start", f"--node-ip-address={host.ip}", *shape, *options)


@contextmanager
def head_only(ray: Ray, store: int = SMALL_STORE) -> Iterator[Callable[[], None]]:
    """A connected cluster, and the function that adds the far host to it."""
    with two_hosts() as (head, far):
        address = f"{head.ip}:{PORT}"
        quiet = ("--include-dashboard=false", "--disable-usage-stats")
        start_node(ray, head, "--head", f"--port={PORT}", "--num-cpus=0", *quiet, store=store)

        def join() -> None:
            start_node(ray, far, f"--address={address}", store=store)
            deadline = time.monotonic() + PATIENCE
            while sum(node["Alive"] for node in ray.nodes()) < 2:
                check(time.monotonic() < deadline, True)
                time.sleep(0.005)

        ray.init(address=address, _node_ip_address=head.ip)
        try:
            yield join
        finally:
            ray.shutdown()


@host_workload("Hosts: a node joined", "ms", at_least={"ray": 10})
def host_join(ray: Ray, meter: Meter) -> float:
    with head_only(ray) as join:
        with meter.lap():
            join()
        check(ray.get(ray.remote(**FAR)(lambda: socket.gethostname()).remote()), "far")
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
