"""Flower simulates federated clients in a pool of actors."""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

client, server, results = ClientApp(), ServerApp(), []


@client.train()
def train(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([weights + context.node_config["partition-id"]])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3)
    results.append(strategy.start(grid, ArrayRecord([np.zeros(4)]), num_rounds=2))


backend = {
    "init_args": {"num_cpus": 2, "include_dashboard": False},
    "client_resources": {"num_cpus": 1, "num_gpus": 0},
}
run_simulation(server, client, num_supernodes=3, backend_config=backend)
np.testing.assert_allclose(results[0].arrays.to_numpy_ndarrays()[0], 2)
