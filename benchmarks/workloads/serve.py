"""Serve beside Ray Serve and one bare uvicorn. wrk is the load, and shares the machine's CPUs.

No server writes an access log, although Ray's do by default.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from http.client import HTTPConnection
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from benchmarks import serving, wrk
from benchmarks.processes import Processes
from benchmarks.serving import ECHO, PIPELINE, STREAM, TOKENS, Application
from benchmarks.workload import Meter, Ray, Reference, Workload, check, workload
from benchmarks.wrk import Load, Target

if TYPE_CHECKING:
    from benchmarks.session import Session

SECONDS = 3  # Of one load, unless its answers are slow.
LONGEST = 20
# Each call through a handle joins control's history of tasks, which is full after 100,000.
WARMING_REQUESTS = 100_000

BOTH: dict[str, Any] = {"skip": {"pool", "dask"}, "needs": "wrk", "warms_itself": True}
WITHOUT_WRK = BOTH | {"needs": "uvicorn"}
ALONE = BOTH | {"skip": {"ray", "pool", "dask"}}


@cache
def start(ray: Ray) -> tuple[ModuleType, int]:
    """The engine's `serve`, and its port."""
    serve, port = import_module(f"{ray.__name__}.serve"), serving.free_port()
    serve.start(http_options={"port": port}, logging_config={"enable_access_log": False})
    return serve, port


@contextmanager
def deployed(ray: Ray, application: Application) -> Iterator[Target]:
    serve, port = start(ray)
    serve.run(application.deployed(serve))
    try:
        yield application.at(port)
    finally:
        serve.delete("default")


def checked_load(seconds: float, target: Target, connections: int) -> Load:
    load = wrk.run_for(seconds, target, connections)
    check(f"{load.failed} failed requests", "0 failed requests")
    return load


def warm_load(meter: Meter, target: Target, connections: int) -> Load:
    first = checked_load(meter.scale, target, connections)
    # Requests that are unfinished at the end count for nothing, so they must be a small share.
    seconds = min(max(SECONDS, 20 * first.median_ms / 1000), LONGEST)
    return checked_load(seconds * meter.scale, target, connections)


class SharedLoad:
    """One load gives the figures of three rows. A row that asks again begins the next round."""

    def __init__(self, run: Callable[..., Load], work: int) -> None:
        self._run, self._work = run, work
        self._unread: dict[str, float] = {}

    def figure(self, name: str, *arguments: Any) -> float:
        if name not in self._unread:
            load = self._run(*arguments)
            rate = self._work * load.requests / load.seconds
            self._unread = {"rate": rate, "median": load.median_ms, "p99": load.p99_ms}
        return self._unread.pop(name)


def rows(
    name: str,
    title: str,
    unit: str,
    ours: SharedLoad,
    bare: SharedLoad | None,
) -> Iterator[Workload]:
    """The rate, and the median and 99th percentile of latency."""
    for figure, suffix, words in (
        ("rate", "", ""),
        ("median", "_median", ": median"),
        ("p99", "_p99", ": 99th percentile"),
    ):

        def measure(ray: Ray, meter: Meter, figure: str = figure) -> float:
            return ours.figure(figure, ray, meter)

        measure.__name__ = name + suffix
        yield Workload(
            measure,
            f"Serve: {title}{words}",
            "ms" if suffix else unit,
            reference=bare
            and Reference("uvicorn", partial(bare.figure, figure), ["wrk", "uvicorn"]),
            **(BOTH if bare else WITHOUT_WRK),
        )


def over_http(application: Application, connections: int, work: int = 1) -> list[SharedLoad]:
    def on_engine(ray: Ray, meter: Meter) -> Load:
        with deployed(ray, application) as target:
            return warm_load(meter, target, connections)

    def on_uvicorn(meter: Meter) -> Load:
        with serving.bare_uvicorn(application) as target:
            return warm_load(meter, target, connections)

    return [SharedLoad(on_engine, work), SharedLoad(on_uvicorn, work)]


def call_handle(ray: Ray, meter: Meter) -> Load:
    def latencies(seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds
        while (before := time.perf_counter()) < end or not times:
            answer = same.remote(before).result()
            times.append(time.perf_counter() - before)
            check(answer, before)
        return times

    with deployed(ray, ECHO):
        same = start(ray)[0].get_app_handle("default").same
        latencies(meter.scale)
        times = latencies(SECONDS * meter.scale)
    median, p99 = 1000 * np.percentile(times, [50, 99])
    return Load(len(times), sum(times), median, p99)


serve_echo, serve_echo_median, serve_echo_p99 = rows(
    "serve_echo", "echo over 32 connections", "requests/s", *over_http(ECHO, 32)
)
serve_single, serve_single_median, serve_single_p99 = rows(
    "serve_single", "echo over one connection", "requests/s", *over_http(ECHO, 1)
)
serve_pipeline, serve_pipeline_median, serve_pipeline_p99 = rows(
    "serve_pipeline",
    "FastAPI calls two deployments, over 32 connections",
    "requests/s",
    *over_http(PIPELINE, 32),
)
serve_handle, serve_handle_median, serve_handle_p99 = rows(
    "serve_handle", "a handle's calls, one at a time", "calls/s", SharedLoad(call_handle, 1), None
)
serve_tokens, serve_tokens_median, serve_tokens_p99 = rows(
    "serve_tokens",
    f"answers of {TOKENS} tokens, streamed to 100 clients",
    "tokens/s",
    *over_http(STREAM, 100, TOKENS),
)


def time_first_reply(ray: Ray, init_options: dict[str, Any]) -> float:
    import_module(f"{ray.__name__}.serve")
    before = time.perf_counter()
    with ray.init(**init_options):
        serve, port = start(ray)
        serve.run(ECHO.deployed(serve))
        connection = HTTPConnection("127.0.0.1", port, timeout=wrk.PATIENCE)
        connection.request("POST", "/", serving.MESSAGE)
        answer = connection.getresponse().read().decode()
        seconds = time.perf_counter() - before
    check(answer, ECHO.answer)
    return seconds


@workload("Serve: `init()` to first reply", "ms", probe=True, **WITHOUT_WRK)
def serve_first_reply(session: Session) -> float:
    output = session.run_python(
        f"import {session.engine.api} as ray, {__name__} as suite\n"
        f"print('figure:', suite.time_first_reply(ray, {dict(session.engine.init_options)}))"
    )
    return 1000 * float(output.partition("figure:")[2].split()[0])


def slow_echo(**options: Any) -> Application:
    return Application(partial(serving.slow_echo, **options), ECHO.plain, ECHO.answer)


def wait_for_replicas(serve: ModuleType, count: int) -> None:
    """Until that many are running, and none is starting or stopping."""
    deadline = time.monotonic() + wrk.PATIENCE
    while True:
        (deployment,) = serve.status().applications["default"].deployments.values()
        states = {state: number for state, number in deployment.replica_states.items() if number}
        if states == ({"RUNNING": count} if count else {}):
            return
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited in vain for {count} replicas. There are {states}.")
        time.sleep(0.01)


def times(meter: Meter, count: int) -> range:
    return range(max(1, round(count * meter.scale)))


@workload("Serve: failed under load, in 5 rolling updates", "requests", **ALONE)
def serve_update(ray: Ray, meter: Meter) -> float:
    serve, application = start(ray)[0], slow_echo(num_replicas=2)

    def update() -> None:
        for _ in times(meter, 5):
            serve.run(application.deployed(serve))
            wait_for_replicas(serve, 2)

    with deployed(ray, application) as target:
        return wrk.count_failures(update, target, connections=32)


@workload("Serve: failed, in 5 times to zero replicas and back", "requests", **ALONE)
def serve_zero(ray: Ray, meter: Meter) -> float:
    """Requests come at random, so some arrive just as the last replica is going."""
    serve = start(ray)[0]
    scaling = {"min_replicas": 0, "max_replicas": 1, "downscale_delay_s": 0, "upscale_delay_s": 0}
    scaling |= {"metrics_interval_s": 0.05, "look_back_period_s": 0.1}

    def watch() -> None:
        for _ in times(meter, 5):
            wait_for_replicas(serve, 0)
            wait_for_replicas(serve, 1)

    with deployed(ray, slow_echo(autoscaling_config=scaling)) as target:
        return wrk.count_failures(watch, target, connections=2, longest_pause_ms=4000)


@workload("Serve: failed under load, when a replica with 8 is killed", "requests", **ALONE)
def serve_kill(ray: Ray, meter: Meter) -> float:
    """Half of the 32 requests are waiting for a replica, and none of those may fail."""
    serve = start(ray)[0]

    def kill() -> None:
        handle = serve.get_app_handle("default")
        time.sleep(meter.scale)
        victim = psutil.Process(handle.pid.remote().result())
        victim.kill()
        victim.wait(wrk.PATIENCE)
        time.sleep(meter.scale)
        wait_for_replicas(serve, 2)

    with deployed(ray, slow_echo(num_replicas=2, max_ongoing_requests=8)) as target:
        return wrk.count_failures(kill, target, connections=32)


def growth(ray: Ray, meter: Meter, application: Application, requests: int) -> float:
    """Of all the engine's processes (PSS) in MB, once their bounded tables have filled."""

    def memory_after(count: int) -> float:
        while count > 0:
            count -= checked_load(SECONDS * meter.scale, target, 32).requests
        return Processes.of_this_session().pss() / 1e6

    with deployed(ray, application) as target:
        before = memory_after(min(WARMING_REQUESTS, meter.scaled(WARMING_REQUESTS)))
        return memory_after(meter.scaled(requests)) - before


@workload("Serve: growth of memory over a million echoes", "MB", **ALONE)
def serve_memory(ray: Ray, meter: Meter) -> float:
    return growth(ray, meter, ECHO, 1_000_000)


@workload("Serve: growth of memory over 100,000 requests of FastAPI", "MB", **ALONE)
def serve_pipeline_memory(ray: Ray, meter: Meter) -> float:
    return growth(ray, meter, PIPELINE, 100_000)
