"""TorchTrainer with the real library. Importing that is slow, so each test does several things."""

import collections
import importlib.util
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

import localray as ray
from localray import train
from localray.train.torch import TorchTrainer
from tests.train.support import Recorder, content, rank

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def learn():
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    train.torch.enable_reproducibility(3)
    inputs = torch.randn(64, 2)
    rows = TensorDataset(inputs, inputs @ torch.tensor([2.0, -3.0]), torch.arange(64))
    loader = train.torch.prepare_data_loader(DataLoader(rows, batch_size=8, shuffle=True))
    model = train.torch.prepare_model(layer := torch.nn.Linear(2, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(8):
        loader.sampler.set_epoch(epoch)
        seen = []
        for features, targets, numbers in loader:
            optimizer.zero_grad()
            (loss := torch.nn.functional.mse_loss(model(features).squeeze(), targets)).backward()
            optimizer.step()
            seen += numbers.tolist()
    with pytest.raises(RuntimeError, match="FSDP is only available with GPU"):
        train.torch.prepare_model(layer, parallel_strategy="fsdp")
    with pytest.raises(ValueError, match="batch_sampler"):
        train.torch.prepare_data_loader(DataLoader(rows, batch_sampler=[[0]]))
    variables = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK")]
    torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("gloo")  # The variables suffice for a group of one's own.
    torch.distributed.all_reduce(ranks := torch.ones(1))
    metrics = {"loss": loss, "weights": layer.weight[0], "seen": seen, "variables": variables}
    train.report({**metrics, "sums": collections.defaultdict(float, ranks=ranks)})


def reduce():
    import torch

    torch.distributed.all_reduce(torch.ones(1))


def devices():
    import torch

    torch.cuda.is_available = lambda: True  # The GPUs are pretend ones.
    found = [device.index for device in train.torch.get_devices()]
    train.report({"visible": os.environ["CUDA_VISIBLE_DEVICES"], "devices": found})


@pytest.mark.init(num_gpus=5)
def test_a_process_group_trains_and_its_failures_are_explained(
    runtime, fit, monkeypatch, said, gate
):
    fit(learn, kind=TorchTrainer, callbacks=[recorder := Recorder()])

    ((first, second),) = recorder.rounds
    assert first["weights"] == second["weights"] == pytest.approx([2, -3], abs=0.01)
    assert type(first["loss"]) is float and repr(first["sums"]) == "{'ranks': 2.0}"
    assert sorted(first["seen"] + second["seen"]) == list(range(64))
    assert second["variables"] == ["1", "1", "2", "0"]

    # The error is the rank's own, and not its peer's broken connection.
    with pytest.raises(train.WorkerGroupError, match="SIGKILL") as failure:
        fit(lambda: os.kill(os.getpid(), signal.SIGKILL) if rank() else reduce(), kind=TorchTrainer)
    assert list(failure.value.worker_failures) == [1]

    with pytest.raises(train.WorkerGroupError, match="names the interface 'absent0'"):
        env = {"GLOO_SOCKET_IFNAME": "absent0"}
        fit(reduce, backend_config=config_with(env))

    monkeypatch.setenv("RAY_TRAIN_COLLECTIVE_WARN_INTERVAL_S", "0.4")
    with pytest.raises(train.WorkerGroupError, match="had already returned on rank 1"):
        fit(lambda: rank() or reduce(), kind=TorchTrainer)

    def late():
        gate.pass_through() if rank() else gate.wait_for_arrivals()
        reduce()

    said.texts.clear()
    said.on("rank 0 in all_reduce. It waits for rank 1.", gate.open)
    fit(late, kind=TorchTrainer)
    assert re.search(r"(?s)Rank 1 \(pid.*in late", said.having("It waits for rank 1."))

    with pytest.raises(ValueError, match=r"no backend 'glo'.*TorchConfig\(backend='gloo'\)"):
        config = train.torch.TorchConfig("cpu:glo")
        fit(reduce, kind=TorchTrainer, torch_config=config, max_failures=-1)

    # Each rank sees the GPUs of its node's ranks, and not the one that others hold.
    ray.get((other := ray.util.placement_group([{"GPU": 1}])).ready())
    options = {"use_gpu": True, "resources_per_worker": {"GPU": 2}, "callbacks": [recorder]}
    fit(devices, kind=TorchTrainer, torch_config=train.torch.TorchConfig("gloo"), **options)
    ray.util.remove_placement_group(other)

    first, second = recorder.rounds[-1]
    assert first["visible"] == second["visible"] and len(first["visible"].split(",")) == 4
    assert sorted(first["devices"] + second["devices"]) == [0, 1, 2, 3]


def test_in_the_calling_process_the_function_has_a_ranks_variables(fit):
    def loop():
        reduce()
        return [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]

    before = dict(os.environ)

    assert fit(loop, 0, kind=TorchTrainer).return_value == ["0", "0", "1"]
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} & (os.environ.keys() - before.keys())


def config_with(variables):
    class Setting(train.torch.TorchConfig().backend_cls):
        def on_start(self, worker_group, backend_config):
            worker_group.execute(lambda: os.environ.update(variables))
            super().on_start(worker_group, backend_config)

    class Config(train.torch.TorchConfig):
        backend_cls = Setting

    return Config()


def test_the_same_script_runs_under_torchrun(tmp_path):
    source = """
        import tempfile, torch
        from localray import train
        from localray.train.collective import broadcast_from_rank_zero
        from localray.train.torch import TorchTrainer

        def loop():
            rank = train.get_context().get_world_rank()
            torch.distributed.all_reduce(total := torch.tensor(rank + 1))
            word = broadcast_from_rank_zero(f"from {rank}")
            with tempfile.TemporaryDirectory() as directory:
                open(f"{directory}/rank", "w").write(str(rank))
                train.report({"total": total, "word": word}, train.Checkpoint(directory))

        scaling, run = train.ScalingConfig(num_workers=0), train.RunConfig("run", ".")
        TorchTrainer(loop, scaling_config=scaling, run_config=run).fit()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {**os.environ, "TMPDIR": str(tmp_path)}

    subprocess.run([*command, *meeting, "script.py"], cwd=tmp_path, env=env, check=True)

    for number, path in enumerate([tmp_path / "run", tmp_path / "run" / "rank_1"]):
        result = train.Result.from_path(path)
        assert result.metrics == {"total": 3, "word": "from 0"}
        assert content(result.checkpoint) == {"rank": number}
