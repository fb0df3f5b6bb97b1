"""Train a classifier of digits on two workers, twice. The second time, one of them is killed.

The workers start again from the latest checkpoint, in the middle of an epoch, and end with the same
accuracy. On a cluster they spread over the hosts, which need no shared disk.

    pip install "localray[train]" scikit-learn torch
    python examples/train_digits.py
"""

import os
import signal
import socket
import tempfile

import numpy as np

import localray as ray
from localray import train
from localray.train.torch import TorchTrainer, get_device, prepare_model

EPOCHS, STEPS_BETWEEN_CHECKPOINTS = 5, 10


def train_loop(config):
    import torch
    from torch import nn

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model = prepare_model(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = {"step": 0, "data": None}
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            state = torch.load(f"{directory}/state.pt", map_location=get_device())
        network.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    rank, step = train.get_context().get_world_rank(), state["step"]
    shard = train.get_dataset_shard("train", state_dict=state["data"])
    while shard.state_dict()["epoch"] < EPOCHS:
        for batch in shard.iter_torch_batches(batch_size=32):
            loss = nn.functional.cross_entropy(model(batch["pixels"]), batch["digit"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step == config["crash_at"] and rank == 1 and not checkpoint:
                os.kill(os.getpid(), signal.SIGKILL)
            if step % STEPS_BETWEEN_CHECKPOINTS or rank != 0:
                train.report({"loss": loss})
                continue
            state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
            with tempfile.TemporaryDirectory() as directory:
                state |= {"step": step, "data": shard.state_dict()}
                torch.save(state, f"{directory}/state.pt")
                train.report({"loss": loss}, train.Checkpoint.from_directory(directory))

    (test,) = train.get_dataset_shard("test").iter_torch_batches(batch_size=1000)
    accuracy = (network(test["pixels"]).argmax(dim=1) == test["digit"]).float().mean()
    train.report({"accuracy": accuracy, "host": socket.gethostname()})


def load_datasets():
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(digits))
    rows = [{"pixels": np.float32(pixels[i] / 16), "digit": int(digits[i])} for i in order]
    return {"train": ray.data.from_items(rows[300:]), "test": ray.data.from_items(rows[:300])}


def main(storage):
    datasets = load_datasets()
    for name, crash_at in [("undisturbed", None), ("interrupted", 35)]:
        result = TorchTrainer(
            train_loop,
            train_loop_config={"crash_at": crash_at},
            datasets=datasets,
            dataset_config=train.DataConfig(datasets_to_split=["train"]),
            scaling_config=train.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
            run_config=train.RunConfig(
                name=name,
                storage_path=storage,
                failure_config=train.FailureConfig(max_failures=1),
                checkpoint_config=train.CheckpointConfig(num_to_keep=2),
            ),
        ).fit()

        reports = result.rank_metrics_dataframe
        gangs, hosts = len(reports.index.unique("attempt")), ", ".join(reports["host"].dropna())
        accuracy = result.metrics["accuracy"]
        print(f"{name}, with {gangs} gang{'s' * (gangs > 1)} on {hosts}: accuracy {accuracy:.4f}")


if __name__ == "__main__":
    with ray.init(), tempfile.TemporaryDirectory() as storage:
        main(storage)
