"""What Data, Train, Tune, Serve and Jobs show on the dashboard."""

import pytest

import localray as ray
from localray import data, serve, train, tune
from localray.job_submission import JobSubmissionClient
from localray.train.data_parallel_trainer import DataParallelTrainer
from tests.dashboard.site import Site

pytestmark = pytest.mark.init(include_dashboard=True, dashboard_port=0)


@pytest.fixture
def site(runtime):
    return Site(runtime.dashboard_url)


def is_in(wanted):
    return lambda row: row["State"]["text"] == wanted


def parts(row):
    return list(row["Parts"]["rows"].values())


def test_a_pipeline_is_shown_while_it_runs_and_with_its_end(site):
    def spoil(batch):
        raise KeyError("price")

    dataset = data.range(100, override_num_blocks=2)
    dataset.set_name("numbers")
    rows = iter(dataset.iter_batches(batch_size=1, prefetch_batches=0))
    next(rows)

    (running,) = site.rows("Data pipelines", 1, that=is_in("RUNNING"))
    list(rows)
    with pytest.raises(KeyError):
        data.range(1).map_batches(spoil).take_all()
    failed, finished = site.rows("Data pipelines", 2, that=lambda row: not is_in("RUNNING")(row))

    assert running["Dataset"] == finished["Dataset"] == "numbers"
    assert is_in("FINISHED")(finished) and finished["Rows out"] == 100
    assert [(stage["Under way"], stage["Done"]) for stage in parts(finished)] == [(0, 2)]
    assert is_in("FAILED")(failed) and "spoil" in failed["Dataset"]
    assert "KeyError: 'price'" in failed["Error"]["more"]


def test_a_training_run_shows_its_metrics_and_leads_to_each_ranks_log(site, tmp_path):
    url, seen = site.url.geturl(), tmp_path / "seen"

    def have_all_reported(run):
        counts = [rank["Reports"] for rank in parts(run)] if "Parts" in run else []
        return counts == [1, 1] and "loss=0.25" in run["Progress"]

    def loop():
        print("rank", train.get_context().get_world_rank())
        train.report({"loss": 0.25})
        if train.get_context().get_world_rank() == 0:
            Site(url).rows("Training runs", 1, that=have_all_reported)
            seen.touch()
            raise ValueError("diverged")

    scaling = train.ScalingConfig(num_workers=2)
    config = train.RunConfig(name="net", storage_path=str(tmp_path), verbose=0)
    with pytest.raises(Exception, match="diverged"):
        DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit()

    (run,) = site.rows("Training runs", 1, that=is_in("FAILED"))

    assert seen.exists() and (run["Run"], run["Workers"]) == ("net", 2)
    assert "diverged" in run["Latest error"]["more"]
    assert [site.lines_of(rank["Log"][0])["text"] for rank in parts(run)] == [
        "rank 0\n",
        "rank 1\n",
    ]


def test_an_experiment_shows_its_trials(site, tmp_path):
    tune.Tuner(
        lambda config: {"score": 1 / config["x"]},
        param_space={"x": tune.grid_search([2, 0])},
        tune_config=tune.TuneConfig(metric="score", mode="max"),
        run_config=tune.RunConfig(name="sweep", storage_path=str(tmp_path), verbose=0),
    ).fit()

    (row,) = site.rows("Tune experiments", 1, that=is_in("FINISHED"))

    assert (row["Experiment"], row["Terminated"], row["Error"]) == ("sweep", 1, 1)
    assert [(trial["Parameters"], trial["score"]) for trial in parts(row)] == [
        ("x=0", ""),
        ("x=2", 0.5),
    ]


def test_a_submitted_job_has_its_reason_and_its_whole_log_without_its_secret(site):
    client = JobSubmissionClient()
    command = 'echo "$KEY"; seq 300000; exit 3'
    client.submit_job(entrypoint=command, submission_id="nightly", secrets={"KEY": "hunter2"})
    client.submit_job(entrypoint="true", submission_id="later", entrypoint_resources={"tape": 1})

    (failed,) = site.rows("jobs", 1, that=is_in("FAILED"), filter="nightly")
    driver, waiting, _ = site.rows("jobs", 3)
    tail, whole = (site.lines_of(failed["Log"][0], lines=count) for count in (2, 10**6))

    assert is_in("RUNNING")(driver) and "tape" in str(waiting["Message"])
    assert "3" in str(failed["Message"]) and tail["text"] == "299999\n300000\n"
    masked, *numbers = whole["text"].splitlines()
    assert "hunter2" not in masked and numbers == [str(n) for n in range(1, 300_001)]


def test_a_submission_id_finds_all_that_its_program_did(site):
    program = "import ray; ray.get(ray.remote(abs).options(name='theirs').remote(1))"
    JobSubmissionClient().submit_job(entrypoint=f'python -c "{program}"', submission_id="Nightly")
    ray.get(ray.remote(abs).options(name="ours").remote(1))

    (row,) = site.rows("tasks", 1, filter="Nightly")

    assert row["Name"]["text"] == "theirs"


def test_an_application_shows_its_replicas_and_why_another_has_failed(site, gate):
    @serve.deployment
    def slow():
        print("serving")
        gate.pass_through()

    @serve.deployment(max_constructor_retry_count=1, ray_actor_options={"num_cpus": 0})
    class Broken:
        def __init__(self):
            raise KeyError("weights")

    serve.start(proxy_location="Disabled")
    handle = serve.run(slow.bind(), name="api", route_prefix="/v1")
    response = ray.remote(num_cpus=0)(lambda: handle.remote().result()).remote()
    (pid,) = gate.wait_for_arrivals()
    with pytest.raises(RuntimeError, match="weights"):
        serve.run(Broken.bind(), name="model", route_prefix=None)

    api, model = site.rows("Serve applications", 2, that=lambda row: not is_in("DEPLOYING")(row))
    (replica,) = parts(api)

    assert is_in("RUNNING")(api) and (api["Route"], api["Replicas"]) == ("/v1", "1 of 1")
    assert (replica["Deployment"], replica["Requests"]) == ("slow", 1)
    assert "serving\n" in site.lines_of(replica["Log"][0])["text"]
    assert [row["Application"] for row in site.table("Serve applications", filter=pid)] == ["api"]
    assert site.view("work")["totals"]["running"] == 2  # The request, and the task that made it.
    assert is_in("DEPLOY_FAILED")(model) and "weights" in model["Message"]["more"]
    gate.open()
    ray.get(response)
    serve.shutdown()
    site.wait(lambda: not site.view("published"), "its section has gone")
