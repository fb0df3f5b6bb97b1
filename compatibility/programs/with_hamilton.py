"""Hamilton runs a dataflow in tasks, through its graph adapter and through its task executor."""

import os

import pandas as pd
import ray
from hamilton import ad_hoc_utils, base, driver
from hamilton.execution import executors
from hamilton.function_modifiers.metadata import ray_remote_options
from hamilton.htypes import Collect, Parallelizable
from hamilton.plugins import h_ray


def spend_per_signup(spend: pd.Series, signups: pd.Series) -> pd.Series:
    return spend / signups


@ray_remote_options(num_cpus=0.5)
def above_average(spend_per_signup: pd.Series) -> pd.Series:
    return spend_per_signup - spend_per_signup.mean()


def number(count: int) -> Parallelizable[int]:
    yield from range(count)


def square(number: int) -> tuple:
    return number**2, os.getpid()


def squares(square: Collect[tuple]) -> list:
    return list(square)


def module_of(*functions):
    module = ad_hoc_utils.create_temporary_module(*functions)
    ray.cloudpickle.register_pickle_by_value(module)  # Ray's workers could not import it.
    return module


ray.init()
flow = module_of(spend_per_signup, above_average)
adapter = h_ray.RayGraphAdapter(result_builder=base.PandasDataFrameResult())
inputs = {"spend": pd.Series([10, 40, 90]), "signups": pd.Series([1, 2, 3])}
table = driver.Driver({}, flow, adapter=adapter).execute(["above_average"], inputs=inputs)
assert list(table["above_average"]) == [-10, 0, 10]
ray.shutdown()

dynamic = (
    driver.Builder()
    .with_modules(module_of(number, square, squares))
    .enable_dynamic_execution(allow_experimental_mode=True)
    .with_local_executor(executors.SynchronousLocalTaskExecutor())
    .with_remote_executor(h_ray.RayTaskExecutor(num_cpus=2))
    .build()
)
values, pids = zip(*dynamic.execute(["squares"], inputs={"count": 5})["squares"], strict=True)
assert sorted(values) == [0, 1, 4, 9, 16]
assert os.getpid() not in pids
