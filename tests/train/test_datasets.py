"""Each rank's share of a Dataset."""

import os
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import chain

import pytest

import localray as ray
from localray import train
from localray.train.data_parallel_trainer import DataParallelTrainer
from tests.support import wait_until
from tests.train.support import Recorder, content, rank, report

pa = pytest.importorskip("pyarrow")


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def test_ranks_get_as_many_batches_lose_no_row_and_go_on_in_mid_epoch(runtime, fit, tmp_path, said):
    """The workers hold every CPU. One runtime serves it all, since importing Data is slow."""

    def survey():
        shard, tiny = train.get_dataset_shard("train"), train.get_dataset_shard("tiny")
        with pytest.raises(KeyError, match="Did you mean 'train'"):
            train.get_dataset_shard("trian")
        if rank() == 0:
            tiny.materialize()
        train.report(
            {
                "full": ids(shard.iter_batches(batch_size=10)),
                "ragged": ids(shard.iter_batches(batch_size=8)),
                "dropped": ids(shard.iter_batches(batch_size=10, drop_last=True)),
                "blocks": ids(train.get_dataset_shard("uneven").iter_batches(batch_size=None)),
                "rows": len(list(shard.iter_rows())),
                "materialized": shard.materialize().count(),
                "tiny": ids(tiny.iter_batches()),
                "whole": ids(train.get_dataset_shard("whole").iter_batches()),
                "state": shard.state_dict(),
            }
        )

    shuffled = ray.data.range(41, override_num_blocks=3).random_shuffle(seed=7).materialize()
    datasets = {"train": shuffled, "tiny": ray.data.range(1), "whole": lambda: ray.data.range(3)}
    datasets["uneven"] = ray.data.from_arrow([pa.table({"id": [n] * n}) for n in (1, 5, 3)])
    config = train.DataConfig(datasets_to_split=["train", "tiny", "uneven"])
    fit(survey, datasets=datasets, dataset_config=config, callbacks=[recorder := Recorder()])

    (warning,) = said.texts
    assert "'tiny' number 2 on rank 0 and 1 on rank 1" in warning
    (ranks,) = recorder.rounds
    lengths = {
        key: [[*map(len, each[key])] for each in ranks] for key in ("full", "ragged", "dropped")
    }
    assert lengths == {
        "full": [[10, 11], [10, 10]],
        "ragged": [[8, 8, 5], [8, 8, 4]],
        "dropped": [[10, 10], [10, 10]],
    }
    assert sorted(id for each in ranks for batch in each["full"] for id in batch) == [*range(41)]
    assert [each["blocks"] for each in ranks] == [[[1, 5, 5], [3, 3]], [[5, 5, 5], [3]]]
    assert [(each["rows"], each["materialized"]) for each in ranks] == [(20, 21), (20, 20)]
    assert [(each["tiny"], each["whole"]) for each in ranks] == [([], [[0, 1, 2]])] * 2
    assert ranks[0]["state"] == ranks[1]["state"]

    def interrupted(config):
        checkpoint = train.get_checkpoint()
        shard = train.get_dataset_shard("train", checkpoint and content(checkpoint)["data"])
        while shard.state_dict()["epoch"] < 2:
            for batch in shard.iter_batches(batch_size=8, **config):
                report({"ids": batch["id"].tolist()}, {"data": shard.state_dict()})
                if not checkpoint and rank() == 1:
                    os._exit(1)

    for name, options in [
        ("plain", {}),
        ("mixed", {"local_shuffle_buffer_size": 8, "local_shuffle_seed": 1}),
    ]:
        recorder = Recorder()
        settings = {"max_failures": 1, "callbacks": [recorder], "train_loop_config": options}
        fit(interrupted, name=name, datasets={"train": shuffled}, **settings)

        for number, each in enumerate(ranks):
            batches = [round[number]["ids"] for round in recorder.rounds]
            assert batches[:3] == batches[3:]
            assert sorted(chain(*batches[:3])) == sorted(chain(*each["ragged"]))
            assert (batches[:3] == each["ragged"]) == (name == "plain")

    with pytest.raises(ValueError, match=r"Pass \['train'\] to restore\(\)"):
        DataParallelTrainer.restore(tmp_path / "plain")


def test_lost_blocks_are_made_again_before_the_workers_take_every_gpu(cluster, fit):
    cluster.add_node(num_cpus=0)
    maker = cluster.add_node(num_cpus=1, num_gpus=1)
    ray.init(cluster.address)
    rows = ray.data.range(50_000, override_num_blocks=1).map(copy, num_gpus=1)
    rows = rows.materialize()
    maker.kill()
    cluster.add_node(num_cpus=1, num_gpus=1)
    wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2, "the node has died")

    def loop():
        return sum(len(batch["id"]) for batch in train.get_dataset_shard().iter_batches())

    result = fit(loop, 1, use_gpu=True, datasets={"train": rows.limit(40_000)})
    assert result.return_value == 40_000


def test_blocks_that_are_lost_while_the_workers_hold_every_cpu_are_made_again(cluster, fit, gate):
    cluster.add_node(num_cpus=0)
    maker = cluster.add_node(num_cpus=1)
    ray.init(cluster.address)
    rows = ray.data.range(50_000, override_num_blocks=2).materialize()
    cluster.add_node(num_cpus=1, resources={"rank": 1})

    def loop():
        gate.pass_through()
        return sum(int(batch["id"].sum()) for batch in train.get_dataset_shard().iter_batches())

    def lose_the_blocks():
        try:
            gate.wait_for_arrivals()
            cluster.remove_node(maker, allow_graceful=False)
        finally:
            gate.open()

    with ThreadPoolExecutor(1) as thread:
        loss = thread.submit(lose_the_blocks)
        result = fit(loop, 1, resources_per_worker={"CPU": 1, "rank": 1}, datasets={"train": rows})
    loss.result()

    assert result.return_value == sum(range(50_000))
