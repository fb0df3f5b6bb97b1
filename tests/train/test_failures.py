"""Workers, nodes and drivers that die, and waits that would not end."""

import os
import re
import signal
import sys
import threading

import pytest

import localray as ray
from localray import train
from localray.train import stacks
from localray.train.backend import Backend, BackendConfig
from localray.train.collective import barrier, broadcast_from_rank_zero
from tests.support import is_running, start_driver, wait_for_exit, wait_until
from tests.train.support import Recorder, content, first_epoch, rank, report, report_epoch


def test_the_old_gang_is_gone_before_the_new_one_starts(runtime, fit, gate, tmp_path):
    def loop():
        if start := first_epoch():
            return start, [is_running(pid) for pid in gate.arrivals()]
        gate.arrive()
        report({}, {"epoch": 0, f"rank-{rank()}": 0})
        if rank() == 1:
            wait_until(
                lambda: len(list(tmp_path.glob("run/.partial*/epoch"))), "rank 0 has a draft"
            )
            os.kill(os.getpid(), signal.SIGKILL)
        report({}, {"epoch": 1, "rank-0": 1})

    result = fit(loop, max_failures=1, callbacks=[recorder := Recorder()])

    assert result.return_value == (1, [False, False])
    assert recorder.contents == [{"epoch": 0, "rank-0": 0, "rank-1": 0}]
    assert [list(failures) for failures in recorder.failures] == [[1]]
    assert [path.name for path in tmp_path.glob("run/*checkpoint*")] == ["checkpoint_000000"]
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the CPUs are free")


def test_each_kind_of_ending_is_named(runtime, fit, tmp_path):
    class Stubborn(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def faulty_line():
        raise Stubborn("this", "that")

    for number, (function, text) in enumerate(
        [
            (faulty_line, r"(?s)\[Rank 0\] Traceback.*in faulty_line.*Stubborn: this and that"),
            (lambda: sys.exit(3), "SystemExit: 3"),
            (lambda: threading.Lock(), "returned a lock, which cannot be sent to the driver"),
            (lambda: os.kill(os.getpid(), signal.SIGKILL), r"(?s)rank 0 \(pid \d+ on .*SIGKILL"),
        ]
    ):
        with pytest.raises(train.WorkerGroupError, match=text) as failure:
            fit(function, 1, name=f"run-{number}")
        stored = train.Result.from_path(tmp_path / f"run-{number}").error
        assert str(stored) == str(failure.value)
    assert fit(lambda: sys.exit(0), 1).error is None


def test_what_the_driver_cannot_load_hides_neither_an_error_nor_a_success(runtime, fit, said):
    driver = os.getpid()

    def load():
        if os.getpid() == driver:
            raise ImportError("only in workers")
        return Own("its text")

    class Own(Exception):
        def __reduce__(self):
            return load, ()

    def faulty_line():
        raise load()

    with pytest.raises(train.WorkerGroupError, match=r"(?s)in faulty_line.*Own: its text"):
        fit(faulty_line, 1)
    result = fit(lambda: train.report({"done": True}) or load(), 1, name="returns")

    assert (result.return_value, result.metrics) == (None, {"done": True})
    assert "only in workers" in said.having("cannot load what the training function returned")


def test_a_backend_that_fails_on_one_rank_does_not_wait_for_the_others(runtime, fit, gate):
    steps = []

    def connect():
        gate.pass_through() if rank() == 0 else 1 / 0

    class Connecting(Backend):
        def on_start(self, worker_group, backend_config):
            steps.append(worker_group.execute(rank))
            worker_group.execute(connect)

        def on_shutdown(self, worker_group, backend_config):
            steps.append("shutdown")
            worker_group.execute(rank)

    class Config(BackendConfig):
        backend_cls = Connecting

    with pytest.raises(train.WorkerGroupError, match=r"(?s)\[Rank 1\].*ZeroDivisionError"):
        fit(lambda: None, backend_config=Config(), max_failures=1)

    assert steps == [[0, 1], "shutdown"] * 2


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_callbacks_error_ends_the_run(fit, num_workers):
    class Faulty(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            raise OSError(run_context.get_run_config().name)

    def loop():
        while True:
            report_epoch(0)

    if num_workers:
        ray.init("local", num_cpus=2)
    with pytest.raises(train.ControllerError, match="OSError: run"):
        fit(loop, num_workers, callbacks=[Faulty()], max_failures=-1)


def test_a_script_goes_on_after_ctrl_c_and_after_sigkill(tmp_path, gate):
    source = """
        import os, time
        import localray
        from localray import train
        from localray.train.data_parallel_trainer import DataParallelTrainer
        from tests.train.support import first_epoch, report_epoch

        def loop():
            report_epoch(epoch := first_epoch())
            if train.get_context().get_world_rank() == 0:
                print(f"epoch {epoch} in {os.getpid()}", flush=True)
            time.sleep(0 if epoch == 2 else 600)

        localray.init(num_cpus=2)
        scaling, run = train.ScalingConfig(num_workers=2), train.RunConfig("run", ".")
        DataParallelTrainer(loop, scaling_config=scaling, run_config=run).fit()
    """
    env = {"PYTHONPATH": os.path.dirname(os.path.dirname(os.path.dirname(__file__)))}

    for epoch, number in enumerate([signal.SIGINT, signal.SIGKILL, 0]):
        with start_driver(tmp_path, source, env=env) as driver:
            *_, word, seen, _, pid = driver.stdout.readline().split()
            assert (word, seen) == ("epoch", str(epoch))
            if number:
                driver.send_signal(number)
            assert driver.wait(60) == -number
            wait_for_exit(int(pid))

    assert content(train.Result.from_path(tmp_path / "run").checkpoint) == {"epoch": 2}


def test_a_gang_ends_with_the_actor_that_called_fit(runtime, trainer, gate):
    @ray.remote(num_cpus=0)
    class Caller:
        def fit(self, trainer):
            trainer.fit()

    caller = Caller.remote()
    call = caller.fit.remote(trainer(lambda: gate.pass_through()))
    pids = gate.wait_for_arrivals(2)

    ray.kill(caller)

    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(call)
    for pid in pids:
        wait_for_exit(pid)
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "the group has been removed")


def test_an_elastic_run_shrinks_with_the_cluster_and_grows_with_it(cluster, fit):
    cluster.add_node(num_cpus=1)
    second = cluster.add_node(num_cpus=1)
    ray.init(cluster.address)
    sizes = []

    class Operator(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            if sizes[-1:] != [len(metrics)]:
                sizes.append(len(metrics))
                if len(sizes) < 3:
                    second.kill() if sizes == [2] else cluster.add_node(num_cpus=2)

    def loop():
        context, epoch = train.get_context(), first_epoch()
        while context.get_world_size() < 3:
            report_epoch(epoch := epoch + 1)
        nodes = broadcast_from_rank_zero(context.get_local_world_size()), context.get_node_rank()
        report_epoch(epoch, nodes=nodes)

    options = {"max_failures": 2, "elastic_resize_monitor_interval_s": 0, "num_to_keep": 1}
    result = fit(loop, (1, 3), callbacks=[Operator()], **options)

    assert sizes == [2, 1, 3]
    assert result.metrics["epoch"] > 2
    assert set(result.rank_metrics_dataframe["nodes"].dropna().str[1]) == {0, 1}


def test_an_elastic_run_starts_at_full_size_just_after_other_tasks(runtime, fit, monkeypatch):
    monkeypatch.setattr(ray, "available_resources", dict)  # Their resources do not show as free.

    assert fit(lambda: train.get_context().get_world_size(), (1, 2)).return_value == 2


def test_a_cluster_that_stays_too_small_ends_the_run(cluster, fit, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "0")
    cluster.add_node(num_cpus=1)
    second = cluster.add_node(num_cpus=1)
    ray.init(cluster.address)

    class Operator(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            second.kill()

    def loop():
        report_epoch(0)
        threading.Event().wait()

    with pytest.raises(train.ControllerError, match=r"room for 1.*num_workers=\(least, most\)"):
        fit(loop, callbacks=[Operator()], max_failures=-1)


def test_a_node_that_dies_while_the_workers_start_is_a_failure(cluster, fit, gate):
    cluster.add_node(num_cpus=0)
    node = cluster.add_node(num_cpus=2)
    ray.init(cluster.address)
    killer = threading.Thread(target=lambda: (gate.wait_for_arrivals(), node.kill()))
    killer.start()

    with pytest.raises(train.WorkerGroupError, match="died"):
        fit(rank, worker_runtime_env={"worker_process_setup_hook": lambda: gate.pass_through()})
    killer.join()


# Waits


def test_a_busy_cluster_is_waited_for_with_a_word(runtime, fit, impatient, said):
    other = ray.util.placement_group([{"CPU": 1}])
    ray.get(other.ready())
    said.on("other work leaves {'CPU': 1.0} free", lambda: ray.util.remove_placement_group(other))

    assert fit(rank).return_value == 0


def test_the_word_names_the_actors_in_the_way(runtime, fit, impatient, said):
    hog = ray.remote(num_cpus=1)(type("Hog", (), {})).remote()
    idler = ray.remote(num_cpus=0)(type("Idler", (), {})).remote()
    ray.get([hog.__ray_ready__.remote(), idler.__ray_ready__.remote()])
    said.on("These actors hold some: 1 x Hog. ", lambda: ray.kill(hog))

    assert fit(rank).return_value == 0


def test_rank_0_may_checkpoint_alone_while_the_others_wait(runtime, fit, impatient, said, gate):
    said.on("at its report 1", gate.open)

    def loop():
        if rank() == 1:
            gate.pass_through()
        for epoch in range(3):
            if rank() == 0:
                report({"epoch": epoch}, {"epoch": epoch})
            barrier()
        return first_epoch()

    assert fit(loop).return_value == 3
    explanation = said.having("at its report 1 for rank 1 (rank 1 has made 0)")
    assert "Rank 0 (pid" in explanation and "Rank 1 (pid" in explanation


def test_a_barrier_says_whom_it_waits_for_and_where_that_rank_is(
    runtime, fit, impatient, said, gate
):
    def download_the_data():
        gate.pass_through()

    def loop():
        download_the_data() if rank() == 0 else gate.wait_for_arrivals()
        barrier()

    said.on("Rank 1 called barrier()", gate.open)

    fit(loop)

    assert "and rank 0 has not" in said.having("Rank 1 called barrier()")


def test_meetings_that_can_never_happen_raise(runtime, fit):
    def loop():
        with pytest.raises(RuntimeError, match=r"called \w+\(\), but rank \d \w+\(\)"):
            barrier() if rank() else broadcast_from_rank_zero(1)
        if rank() == 0:
            barrier()

    with pytest.raises(train.WorkerGroupError, match="but rank 1 returned without calling it"):
        fit(loop)


def test_a_stack_shows_the_users_frames(fit):
    def inner():
        return stacks.describe(threading.get_ident())

    def loop():
        return inner()

    assert re.findall(r", in (\w+)", fit(loop, 0).return_value)[:2] == ["loop", "inner"]


def test_a_loop_that_is_always_found_in_a_collective_is_not_stuck():
    scope = {}
    arrived, released, samples = threading.Semaphore(0), threading.Semaphore(0), []
    exec(
        compile("def wait(a, r): a.release(); r.acquire()", "/torch/distributed/c.py", "exec"),
        scope,
    )
    thread = threading.Thread(target=lambda: [scope["wait"](arrived, released) for _ in range(2)])
    thread.start()
    watch = stacks.Watch()
    for _ in range(2):
        arrived.acquire()
        assert watch.sample(thread.ident, 0).collective == "wait"
        samples.append(watch._since)
        watch.sample(thread.ident, 0)
        samples.append(watch._since)
        released.release()
    thread.join()

    assert samples[0] == samples[1] < samples[2] == samples[3]
