"""Train one model with `torch.distributed`, with a process on each host of the cluster.

A placement group reserves all the processes or none, so that no rank waits for one that cannot
start. Each gets a GPU if every host has one. On a single host, there are two processes.

    pip install torch    # on every host
    python examples/train_across_hosts.py
"""

import os
import socket

import psutil
import torch
import torch.distributed as dist

import localray as ray
from localray.util import placement_group
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

TRUTH = [2.0, -3.0, 0.5]


@ray.remote
class Rank:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size
        self.ip = ray.util.get_node_ip_address()
        # gloo would use the address of the host's name, which is often a loopback one.
        os.environ["GLOO_SOCKET_IFNAME"] = next(
            name
            for name, entries in psutil.net_if_addrs().items()
            if any(entry.address == self.ip for entry in entries)
        )

    def open_store(self):
        """On rank 0: where the ranks meet."""
        self.store = dist.TCPStore(self.ip, 0, self.size, is_master=True, wait_for_workers=False)
        return self.ip, self.store.port

    def train(self, meeting_point, steps=100):
        store = dist.TCPStore(*meeting_point, self.size) if self.rank else self.store
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)
        device = "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"
        torch.manual_seed(self.rank)  # Each rank has data of its own.
        inputs = torch.randn(256, len(TRUTH), device=device)
        targets = inputs @ torch.tensor(TRUTH, device=device) + 0.1 * torch.randn(256).to(device)

        layer = torch.nn.Linear(len(TRUTH), 1, bias=False, device=device)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs).squeeze(), targets).backward()
            optimizer.step()
        dist.destroy_process_group()
        return socket.gethostname(), layer.weight.squeeze().tolist()


def main():
    nodes = [node["Resources"] for node in ray.nodes() if "CPU" in node["Resources"]]
    size = max(2, len(nodes))
    gpus = int(all(node.get("GPU", 0) >= size / len(nodes) for node in nodes))
    group = placement_group([{"CPU": 1, "GPU": gpus}] * size, strategy="SPREAD")
    ray.get(group.ready())

    ranks = [
        Rank.options(
            num_cpus=1,
            num_gpus=gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote(index, size)
        for index in range(size)
    ]
    meeting_point = ranks[0].open_store.remote()
    results = ray.get([rank.train.remote(meeting_point) for rank in ranks])
    hosts, weights = zip(*results, strict=True)

    # Their data differs, so the ranks can agree only if they have shared their gradients.
    assert all(learnt == weights[0] for learnt in weights)
    print(f"Ranks on {', '.join(hosts)} learnt {[round(weight, 1) for weight in weights[0]]}.")


if __name__ == "__main__":
    with ray.init():
        main()
