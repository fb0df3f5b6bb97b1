"""EconML fits each fold in a task. The estimate is that of a serial fit."""

import numpy as np
import ray
from econml.dml import LinearDML
from sklearn.linear_model import LinearRegression

random = np.random.default_rng(0)
controls = random.normal(size=(300, 3))
treatment = controls[:, 0] + random.normal(size=300)
outcome = 2 * treatment + controls[:, 1] + random.normal(size=300)


def effect(use_ray):
    models = {"model_y": LinearRegression(), "model_t": LinearRegression()}
    estimator = LinearDML(**models, cv=3, random_state=0, use_ray=use_ray)
    return estimator.fit(outcome, treatment, W=controls).ate()


ray.init(num_cpus=2, include_dashboard=False)
np.testing.assert_allclose(effect(use_ray=True), effect(use_ray=False))
