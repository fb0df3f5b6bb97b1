"""The soak's load on the libraries: Data, Train, Serve and Jobs side by side."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from benchmarks.workload import Meter, Ray, check, workload
from localray import data, serve, train
from localray.job_submission import JobStatus, JobSubmissionClient
from localray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def pipeline(meter: Meter) -> None:
    rows = meter.scaled(200_000)
    keyed = data.range(rows).map_batches(lambda batch: {**batch, "key": batch["id"] % 7})
    with tempfile.TemporaryDirectory() as directory:
        keyed.random_shuffle().write_parquet(directory)
        sums = data.read_parquet(directory).groupby("key").sum("id").take_all()
    check(sum(row["sum(id)"] for row in sums), rows * (rows - 1) // 2)


def training(meter: Meter) -> None:
    def count_rows() -> None:
        for _ in range(3):
            rows = sum(len(batch["id"]) for batch in train.get_dataset_shard("ids").iter_batches())
            with tempfile.TemporaryDirectory() as directory:
                Path(directory, str(train.get_context().get_world_rank())).touch()
                train.report({"rows": rows}, train.Checkpoint.from_directory(directory))

    share = meter.scaled(5000)
    with tempfile.TemporaryDirectory() as storage:
        result = DataParallelTrainer(
            count_rows,
            datasets={"ids": data.range(2 * share)},
            scaling_config=train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.25}),
            run_config=train.RunConfig(storage_path=storage),
        ).fit()
        check(result.metrics["rows"], share)


def serving(meter: Meter) -> None:
    """One application serves the whole soak, and another comes and goes."""

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Doubler:
        def double(self, number: int) -> int:
            return 2 * number

        def __call__(self, request: Any) -> int:
            return self.double(int(request.query_params["number"]))

    serve.start(http_options={"port": 0})
    if "lasting" not in serve.status().applications:
        serve.run(Doubler.bind(), name="lasting", route_prefix="/lasting")
    serve.run(Doubler.bind(), name="passing", route_prefix="/passing")
    opener = build_opener(ProxyHandler({}))
    for name in ("lasting", "passing"):
        handle, url = serve.get_app_handle(name), serve.get_url(name)
        for number in range(meter.scaled(200)):
            check(handle.double.remote(number).result(), 2 * number)
            with opener.open(f"{url}?number={number}") as reply:
                check(int(reply.read()), 2 * number)
    serve.delete("passing")


def jobs(meter: Meter) -> None:
    client = JobSubmissionClient()
    ends = {"echo hello": JobStatus.SUCCEEDED, "exit 1": JobStatus.FAILED}
    for command, end in ends.items():
        job = client.submit_job(entrypoint=command)
        while not client.get_job_status(job).is_terminal():
            time.sleep(0.02)
        check(client.get_job_status(job), end)


PARTS = (pipeline, training, serving, jobs)


@workload("One cycle of the libraries' load", "s", warms_itself=True)
def library_cycle(ray: Ray, meter: Meter) -> float:
    with meter.lap(), ThreadPoolExecutor(len(PARTS)) as threads:
        list(threads.map(lambda part: part(meter), PARTS))
    return meter.seconds
