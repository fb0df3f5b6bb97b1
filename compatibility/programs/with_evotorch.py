"""EvoTorch evaluates each population in a pool of actors."""

import ray
from evotorch import Problem
from evotorch.algorithms import SNES


def sphere(x):
    return (x**2).sum()


ray.init(num_cpus=2, include_dashboard=False)
problem = Problem("min", sphere, solution_length=5, initial_bounds=(2, 3), num_actors=2)
searcher = SNES(problem, stdev_init=1, popsize=20)
searcher.run(30)
assert len(problem.actors) == 2
assert searcher.status["pop_best_eval"] < 1
problem.kill_actors()
