"""Training on hosts that share no disk. test_programs.py runs the example, with torch."""

import os

import pytest

import localray as ray
from localray import train
from localray.train import network
from localray.train.backend import Backend, BackendConfig
from localray.train.data_parallel_trainer import DataParallelTrainer
from tests.hosts.lab import need_namespaces
from tests.train.support import content, first_epoch, rank, report

SPREAD = train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")


def test_checkpoints_cross_hosts_that_share_no_disk(lab):
    def loop():
        start = first_epoch()
        report({"start": start}, {"epoch": start, f"host/{rank()}": os.uname().nodename})
        if not start:
            os._exit(1)
        return content(train.get_checkpoint())

    need_namespaces()
    head, _ = lab.cluster("head", "other")
    config = train.RunConfig("run", f"{head.temp}/runs", failure_config=train.FailureConfig(1))
    ray.init()

    result = DataParallelTrainer(loop, scaling_config=SPREAD, run_config=config).fit()

    stored = content(result.checkpoint)
    assert stored == result.return_value and stored.pop("epoch") == 1
    assert sorted(stored.values()) == ["head", "other"]


def test_hosts_that_cannot_reach_each_other_are_named(lab, tmp_path):
    class Connecting(Backend):
        def on_start(self, worker_group, backend_config):
            network.check_connections(worker_group, "GLOO_SOCKET_IFNAME")

    class Config(BackendConfig):
        backend_cls = Connecting

    need_namespaces()
    _, left, right = lab.cluster("head", "left", "right")
    left.shun(right)
    ray.init()
    scaling = train.ScalingConfig(num_workers=3, placement_strategy="STRICT_SPREAD")
    options = {"backend_config": Config(), "run_config": train.RunConfig("run", tmp_path)}
    host = r"rank \d on (left|right) \(10\.77\.0\.\d+ on the interface eth0\)"

    with pytest.raises(train.WorkerGroupError, match=f"{host} cannot connect to the {host}"):
        DataParallelTrainer(rank, scaling_config=scaling, **options).fit()
