"""Flower's older `start_simulation`, whose pool is a subclass of `ActorPool`."""

import numpy as np
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server.strategy import FedAvg
from flwr.simulation import start_simulation


class Client(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + 1], 1, {}

    def evaluate(self, parameters, config):
        return float(parameters[0].mean()), 1, {}


history = start_simulation(
    client_fn=lambda context: Client().to_client(),
    num_clients=3,
    config=ServerConfig(num_rounds=2),
    strategy=FedAvg(initial_parameters=ndarrays_to_parameters([np.zeros(4)])),
    ray_init_args={"num_cpus": 2, "include_dashboard": False},
)
assert history.losses_distributed == [(1, 1.0), (2, 2.0)]
