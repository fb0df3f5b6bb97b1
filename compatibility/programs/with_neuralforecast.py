"""An auto model of neuralforecast chooses its settings with Tune, and reports through Lightning."""

import os

import ray
from neuralforecast import NeuralForecast
from neuralforecast.auto import AutoMLP
from neuralforecast.utils import AirPassengersDF
from ray import tune

ray.init(num_cpus=os.cpu_count(), include_dashboard=False)  # Each trial asks for them all.
config = {
    "input_size": 12,
    "hidden_size": tune.choice([8, 16]),
    "learning_rate": tune.loguniform(1e-3, 1e-2),
    "max_steps": 4,
    "val_check_steps": 2,
    "enable_progress_bar": False,
}
forecaster = NeuralForecast([AutoMLP(h=6, config=config, num_samples=2)], freq="ME")
forecaster.fit(AirPassengersDF)

results = forecaster.models[0].results
assert (len(results), results.num_errors) == (2, 0)
assert forecaster.predict()["AutoMLP"].notna().sum() == 6
