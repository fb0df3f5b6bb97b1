"""From raw logs to a served model that tells which pumps are about to fail.

Data reads and cleans the logs, Tune searches for a good network, Train fits it on two ranks, and
Serve answers requests with it. The logs are generated, and the network is plain numpy.

    python3 dev.py --with data,serve,train examples/pump_faults.py [--storage DIRECTORY]

On several hosts, --storage must be a directory that they share.
"""

import argparse
import asyncio
import json
import socket
import tempfile
import time
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import numpy as np

import localray as ray
from localray import serve, train, tune
from localray.train.collective import broadcast_from_rank_zero
from localray.train.v2.api.data_parallel_trainer import DataParallelTrainer

# The usual reading of each sensor, and its spread.
SENSORS = {"celsius": (60, 8), "vibration": (4, 1), "bar": (12, 2), "rpm": (2900, 150)}
FILES, ROWS_PER_FILE, BATCH, EPOCHS, RANKS = 8, 25_000, 500, 5, 2


def write_logs(directory):
    """A pump fails if it is hot and shakes, or if its pressure and speed disagree."""
    directory.mkdir()
    rng, (usual, spread) = np.random.default_rng(0), np.transpose(list(SENSORS.values()))
    for day in range(FILES):
        heat, shake, pressure, speed = unusual = rng.normal(size=(len(SENSORS), ROWS_PER_FILE))
        failed = (np.minimum(heat, shake) > 0.3) | (abs(pressure - speed) > 1.5)
        rows = np.column_stack([usual + spread * unusual.T, failed])
        rows[rng.random(ROWS_PER_FILE) < 0.02, 0] = -999  # The thermometer was offline.
        header = ",".join([*SENSORS, "failed"])
        np.savetxt(directory / f"day-{day}.csv", rows, "%.5g", ",", header=header, comments="")


# The model is a network with one hidden layer, and a list of arrays is all of its state.


def features(readings):
    return np.column_stack(
        [(np.asarray(readings[name]) - usual) / spread for name, (usual, spread) in SENSORS.items()]
    )


def new_model(width):
    weights = np.random.default_rng(0).normal(0, 0.5, (len(SENSORS), width))
    return [weights, np.zeros(width), np.zeros(width), np.zeros(1)]


def forward(model, x):
    hidden = np.maximum(x @ model[0] + model[1], 0)
    return hidden, (1 + np.tanh(hidden @ model[2] + model[3])) / 2


def learn(model, batch, rate):
    """Take one step of gradient descent."""
    hidden, risk = forward(model, batch["x"])
    error = (risk - batch["y"]) / len(risk)
    inner = np.outer(error, model[2]) * (hidden > 0)
    gradients = batch["x"].T @ inner, inner.sum(0), error @ hidden, error.sum()
    return [array - rate * gradient for array, gradient in zip(model, gradients, strict=True)]


def accuracy(model, batch):
    return float(np.mean((forward(model, batch["x"])[1] > 0.5) == batch["y"]))


def load(checkpoint):
    with checkpoint.as_directory() as directory, np.load(f"{directory}/model.npz") as saved:
        return [saved[f"arr_{index}"] for index in range(4)], int(saved["epoch"])


# Data


def clean(batch):
    is_valid = batch["celsius"] > -999
    return {"x": features(batch)[is_valid], "y": batch["failed"][is_valid]}


def read(files):
    return ray.data.read_csv([str(file) for file in files]).map_batches(clean).materialize()


# Tune


def trial(config, sample, validation):
    model = new_model(config["width"])
    for _ in range(3):
        for start in range(0, len(sample["y"]), BATCH):
            batch = {name: column[start : start + BATCH] for name, column in sample.items()}
            model = learn(model, batch, config["rate"])
        tune.report({"accuracy": accuracy(model, validation)})


def search(sample, validation, storage):
    results = tune.Tuner(
        tune.with_parameters(trial, sample=sample, validation=validation),
        param_space={"width": tune.grid_search([2, 32]), "rate": tune.grid_search([0.01, 1.0])},
        run_config=tune.RunConfig(
            storage_path=storage, failure_config=tune.FailureConfig(max_failures=2), verbose=0
        ),
    ).fit()
    return results.get_best_result("accuracy", "max").config, len(results)


# Train


@ray.remote(num_cpus=0)
class Averager:
    """Each rank hands in its model, and all get the mean once the last one has."""

    def __init__(self):
        self.models, self.mean = [], None

    async def average(self, model):
        if not self.models:
            self.mean = asyncio.get_running_loop().create_future()
        self.models.append(model)
        if len(self.models) == RANKS:
            self.mean.set_result([np.mean(each, 0) for each in zip(*self.models, strict=True)])
            self.models = []
        return await self.mean


def train_loop(config):
    is_first = train.get_context().get_world_rank() == 0
    averager = broadcast_from_rank_zero(Averager.remote() if is_first else None)
    checkpoint = train.get_checkpoint()  # There is one if the ranks have started again.
    model, done = load(checkpoint) if checkpoint else (new_model(config["width"]), 0)
    for epoch in range(done + 1, EPOCHS + 1):
        for batch in train.get_dataset_shard("train").iter_batches(batch_size=BATCH):
            model = learn(model, batch, config["rate"] / epoch)
        model = ray.get(averager.average.remote(model))
        with tempfile.TemporaryDirectory() as directory:
            np.savez(f"{directory}/model.npz", *model, epoch=epoch)
            checkpoint = train.Checkpoint.from_directory(directory) if is_first else None
            train.report({"epoch": epoch}, checkpoint)


def fit(config, dataset, storage):
    result = DataParallelTrainer(
        train_loop,
        train_loop_config=config,
        datasets={"train": dataset},
        scaling_config=train.ScalingConfig(
            num_workers=RANKS, resources_per_worker={"CPU": 0.5}, placement_strategy="SPREAD"
        ),
        run_config=train.RunConfig(
            storage_path=storage, failure_config=train.FailureConfig(max_failures=2)
        ),
    ).fit()
    return load(result.checkpoint)[0]


# Serve


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0.5})
class Predictor:
    def __init__(self, model):
        self.model = model

    async def __call__(self, request):
        return {"risk": forward(self.model, features(await request.json()))[1].item()}


def ask(port, readings):
    """A request fails if its replica dies, so try a few times."""
    for pause in (0.1, 1, 5, 0):
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request("POST", "/", json.dumps(readings))
            reply = connection.getresponse()
            if reply.status == 200:
                return json.load(reply)["risk"]
            problem = f"status {reply.status}"
        except (OSError, HTTPException) as error:
            problem = repr(error)
        finally:
            connection.close()
        time.sleep(pause)
    raise RuntimeError(f"The service does not answer: {problem}")


def serve_and_ask(model, rows):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]  # It is free.
    serve.start(http_options={"port": port})
    try:
        serve.run(Predictor.options(logging_config={"enable_access_log": False}).bind(model))
        return np.array([ask(port, {name: row[name] for name in SENSORS}) for row in rows])
    finally:
        serve.shutdown()


def main(storage):
    write_logs(logs := Path(storage, "logs"))
    *training_days, validation_day, last_day = sorted(logs.iterdir())
    dataset, validation = read(training_days), read([validation_day]).take_batch(10_000)
    print(f"Data:  {dataset.count():,} clean rows from {len(training_days)} files", flush=True)

    config, trials = search(dataset.take_batch(20_000), validation, storage)
    print(f"Tune:  the best of {trials} trials is {config}", flush=True)

    model = fit(config, dataset, storage)
    score = accuracy(model, validation)
    print(f"Train: {score:.1%} right after {EPOCHS} epochs on {RANKS} ranks", flush=True)

    rows = ray.data.read_csv(str(last_day)).filter(lambda row: row["celsius"] > -999).take(200)
    served = serve_and_ask(model, rows)
    expected = clean({name: np.array([row[name] for row in rows]) for name in rows[0]})
    np.testing.assert_allclose(served, forward(model, expected["x"])[1], atol=1e-9)
    right = np.mean((served > 0.5) == expected["y"])
    assert right > 0.9, f"Only {right:.1%} of the answers are right."
    print(f"Serve: all {len(served)} answers are the model's, and {right:.1%} are right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--storage", type=Path, help="default: the temp directory")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().storage) as storage, ray.init():
        main(str(Path(storage).resolve()))
