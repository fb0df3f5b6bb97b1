"""Prefect's task runner starts the runtime, runs a flow's tasks in it, and shuts it down."""

import os

import ray
from prefect import flow, task
from prefect.futures import as_completed
from prefect_ray import RayTaskRunner
from prefect_ray.context import remote_options


@task
def square(number):
    return number**2, os.getpid()


@task
def total(squares):
    return sum(value for value, _ in squares)


@task
def fail():
    raise ValueError("as it should")


@flow(task_runner=RayTaskRunner(init_kwargs={"num_cpus": 2}))
def sum_of_squares(count):
    squares = square.map(range(count))
    assert all(future.result()[1] != os.getpid() for future in as_completed(squares))
    assert isinstance(fail.submit().result(raise_on_failure=False), ValueError)
    with remote_options(num_cpus=1):
        return total.submit(squares).result()


assert sum_of_squares(4) == 14
assert not ray.is_initialized()
