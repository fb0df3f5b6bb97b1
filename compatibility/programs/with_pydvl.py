"""pyDVL values each sample through an executor of its own, which submits tasks."""

import numpy as np
import ray
from pydvl.parallel import RayParallelBackend
from pydvl.utils import Dataset, Utility
from pydvl.value import compute_loo
from sklearn.linear_model import LinearRegression

random = np.random.default_rng(0)
features = random.normal(size=(16, 2))
targets = features @ [1.0, 2.0] + random.normal(size=16)
utility = Utility(LinearRegression(), Dataset.from_arrays(features, targets, random_state=0), "r2")

ray.init(num_cpus=2, include_dashboard=False)
backend = RayParallelBackend()
parallel = compute_loo(utility, n_jobs=2, parallel_backend=backend, progress=False)
np.testing.assert_allclose(parallel.values, compute_loo(utility, progress=False).values)
