"""Submitted jobs, beside Ray's, which need `ray[default]` for the dashboard that takes them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

from benchmarks.workload import CPUS, Meter, Ray, check
from benchmarks.workloads.cluster import NO_CLUSTERS, cluster_workload

_POLL_INTERVAL = 0.005


@contextmanager
def job_client(ray: Ray) -> Iterator[Any]:
    """The first job is not timed, since it starts what an engine starts on first use."""
    on_ray = {"include_dashboard": True, "dashboard_port": 0} if ray.__name__ == "ray" else {}
    context = ray.init(address="local", num_cpus=CPUS, **on_ray)
    try:
        address = f"http://{context.dashboard_url}" if on_ray else None
        client = import_module(f"{ray.__name__}.job_submission").JobSubmissionClient(address)
        await_success(client, client.submit_job(entrypoint="true"))
        yield client
    finally:
        ray.shutdown()


def await_success(client: Any, job: str) -> None:
    while not (status := client.get_job_status(job)).is_terminal():
        time.sleep(_POLL_INTERVAL)
    check(status, "SUCCEEDED")


@cluster_workload("Jobs: submit `echo` and see it succeed", "ms")
def job_round_trip(ray: Ray, meter: Meter) -> float:
    with job_client(ray) as client:
        for number in range(meter.scaled(10)):
            with meter.lap():
                job = client.submit_job(entrypoint=f"echo job {number}")
                await_success(client, job)
            check(f"job {number}" in client.get_job_logs(job).splitlines(), True)
    return 1000 / meter.rate


@cluster_workload("Jobs: 1,000 submitted at once, until all have succeeded", "s")
def job_burst(ray: Ray, meter: Meter) -> float:
    count = meter.scaled(1000)
    with job_client(ray) as client:
        with meter.lap():
            jobs = [client.submit_job(entrypoint=f"echo {number}") for number in range(count)]
            for job in jobs:
                await_success(client, job)
        check(list(map(client.get_job_logs, jobs)), [f"{number}\n" for number in range(count)])
    return meter.seconds


job_burst = replace(job_burst, skip={*NO_CLUSTERS, "ray"})  # Ray would start them all at once.
