"""pymoo evaluates each candidate in a task. The search goes exactly as a serial one does."""

import numpy as np
import ray
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import ElementwiseProblem
from pymoo.optimize import minimize
from pymoo.parallelization.ray import RayParallelization


class Sphere(ElementwiseProblem):
    def __init__(self, **options):
        super().__init__(n_var=10, n_obj=1, xl=-5, xu=5, **options)

    def _evaluate(self, x, out, *args, **kwargs):
        out["F"] = (x**2).sum()


def solve(problem):
    return minimize(problem, GA(pop_size=40), termination=("n_gen", 10), seed=1)


ray.init()
parallel = solve(Sphere(elementwise_runner=RayParallelization(job_resources={"num_cpus": 1})))
np.testing.assert_array_equal(parallel.X, solve(Sphere()).X)
