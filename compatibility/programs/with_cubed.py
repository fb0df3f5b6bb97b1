"""Cubed computes each chunk of an array in a task, and awaits the refs."""

import cubed
import cubed.array_api as xp
import numpy as np
import ray

ray.init(num_cpus=2, include_dashboard=False)
spec = cubed.Spec(work_dir="chunks", allowed_mem="200MB", executor_name="ray")
values = np.arange(36.0).reshape(6, 6)
array = xp.asarray(values, chunks=(3, 3), spec=spec)
np.testing.assert_array_equal(xp.sum(array * array, axis=0).compute(), (values**2).sum(axis=0))
