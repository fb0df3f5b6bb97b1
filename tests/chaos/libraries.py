"""Programs of Data, Train, Serve and Jobs with known answers. One driver runs them all.

Each may retry without limit, so each must succeed.
"""

import http.client
import os
import shlex
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from localray import data, serve, train
from localray.exceptions import RayActorError
from localray.job_submission import JobStatus, JobSubmissionClient
from localray.train.collective import barrier
from localray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from tests.chaos.workloads import STORAGE, expect

_EPOCHS = 4
_JOB = """import localray as ray
ray.init()
print("sum", sum(ray.get([ray.remote(max_retries=-1)(lambda n: n).remote(n) for n in range({})])))
"""


def label(batch):
    time.sleep(0.01)
    return {"id": batch["id"], "key": batch["id"] % 7, "square": batch["id"] ** 2}


class Labeller:
    def __call__(self, batch):
        return label(batch)


def _labelled(round):
    """A Dataset, and the numbers in it."""
    rows = round.rng.choice([100, 20_000, 60_000])  # Its blocks are inline, or in a store.
    dataset = data.range(rows, override_num_blocks=6)
    if round.rng.random() < 0.3:
        pool = data.ActorPoolStrategy(size=2)
        return dataset.map_batches(Labeller, compute=pool, batch_size=None), np.arange(rows)
    return dataset.map_batches(label, batch_size=None), np.arange(rows)


def _right(round, found, wanted):
    expect(found, wanted)
    round.answers += 1


def shuffle_and_sort(round):
    dataset, numbers = _labelled(round)
    batches = dataset.random_shuffle().sort("id").iter_batches(batch_size=None)
    _right(round, [n for batch in batches for n in batch["square"].tolist()], list(numbers**2))


def group(round):
    dataset, numbers = _labelled(round)
    sums = {row["key"]: row["sum(id)"] for row in dataset.groupby("key").sum("id").take_all()}
    _right(round, sums, {key: numbers[key::7].sum() for key in range(7)})


def write_and_read(round):
    """A retried write leaves no row twice."""
    dataset, numbers = _labelled(round)
    directory = tempfile.mkdtemp(dir=os.environ[STORAGE])
    dataset.write_parquet(directory)
    _right(round, sorted(data.read_parquet(directory).to_pandas()["id"]), list(numbers))


def count_epochs():
    """Each rank's checkpoint holds its sum of all epochs so far."""
    name, epochs, total = str(train.get_context().get_world_rank()), 0, 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            epochs, total = map(int, Path(directory, name).read_text().split())
    for epoch in range(epochs + 1, _EPOCHS + 1):
        for batch in train.get_dataset_shard("train").iter_batches(batch_size=5000):
            total += int(batch["id"].sum())
        barrier()
        with tempfile.TemporaryDirectory(dir=os.environ[STORAGE]) as directory:
            Path(directory, name).write_text(f"{epoch} {total}")
            train.report({"epoch": epoch}, train.Checkpoint.from_directory(directory))


def train_on_two_ranks(round):
    dataset, numbers = _labelled(round)
    result = DataParallelTrainer(
        count_epochs,
        datasets={"train": dataset},
        scaling_config=train.ScalingConfig(
            num_workers=2, resources_per_worker={"CPU": 0.25}, placement_strategy="SPREAD"
        ),
        run_config=train.RunConfig(
            storage_path=os.environ[STORAGE], failure_config=train.FailureConfig(max_failures=-1)
        ),
    ).fit()
    totals = [int(Path(result.checkpoint.path, rank).read_text().split()[1]) for rank in "01"]
    _right(round, sum(totals), _EPOCHS * numbers.sum())


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0.25})
class Multiplier:
    def __init__(self, factor):
        self._factor = factor

    def times(self, number):
        time.sleep(0.01)
        return self._factor * number

    def __call__(self, request):
        return self.times(int(request.query_params["number"]))


def _by_handle(handle, number):
    try:
        return handle.times.remote(number).result()
    except RayActorError:
        return None


def _by_http(_, number):
    with closing(http.client.HTTPConnection(urlsplit(serve.get_url()).netloc)) as connection:
        try:
            connection.request("GET", f"/?number={number}")
            reply = connection.getresponse()
            return int(reply.read()) if reply.status == 200 else None
        except (ConnectionError, http.client.HTTPException):
            return None


def deploy_and_ask(round):
    """It replaces the last round's replicas. A request may fail with its replica, but not lie."""
    factor = round.rng.getrandbits(20)
    serve.start(http_options={"port": 0, "location": "HeadOnly"})
    handle = serve.run(Multiplier.bind(factor))
    for number in range(40):
        while (answer := round.rng.choice([_by_handle, _by_http])(handle, number)) is None:
            round.excused += 1
            time.sleep(0.05)
        _right(round, answer, factor * number)


def submit_job(round):
    client, count = JobSubmissionClient(), round.rng.randint(10, 100)
    job = client.submit_job(
        entrypoint=shlex.join([sys.executable, "-c", _JOB.format(count)]),
        entrypoint_num_cpus=0.25,  # So it runs on a node that can be lost.
        max_retries=100,
        retry_delay=0.01,
    )
    _await_end(client, job)
    if client.get_job_status(job) != JobStatus.SUCCEEDED:
        raise RuntimeError(f"{client.get_job_info(job).message}\n{client.get_job_logs(job)}")
    sums = {line for line in client.get_job_logs(job).splitlines() if line.startswith("sum")}
    _right(round, sums, {f"sum {sum(range(count))}"})


def _await_end(client, job):
    while not client.get_job_status(job).is_terminal():
        time.sleep(0.02)


def tidy():
    """End what outlives a program by design, also that of a driver which was killed."""
    serve.shutdown()
    client = JobSubmissionClient()
    for job in client.list_jobs():
        if job.submission_id and not job.status.is_terminal():
            client.stop_job(job.submission_id)
            _await_end(client, job.submission_id)


PROGRAMS = (shuffle_and_sort, group, write_and_read, train_on_two_ranks, deploy_and_ask, submit_job)
