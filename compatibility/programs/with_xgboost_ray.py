"""xgboost_ray trains one model in two actors, and predicts in them."""

import ray
from sklearn.datasets import load_breast_cancer
from xgboost_ray import RayDMatrix, RayParams, predict, train

features, labels = load_breast_cancer(return_X_y=True)

ray.init(num_cpus=3, include_dashboard=False)
actors = RayParams(num_actors=2, cpus_per_actor=1)
model = train({"objective": "binary:logistic"}, RayDMatrix(features, labels), 5, ray_params=actors)
predictions = predict(model, RayDMatrix(features), ray_params=actors)
assert ((predictions > 0.5) == labels).mean() > 0.95
