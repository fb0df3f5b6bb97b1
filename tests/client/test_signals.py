"""Signals, forks and processes that die at bad moments."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import localray as ray
from localray.exceptions import (
    ActorHandleNotFoundError,
    TaskCancelledError,
    WorkerCrashedError,
)
from tests.support import PATIENCE, is_running, run_driver, start_driver, wait_for_exit, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@ray.remote
def echo(value):
    return value


@ray.remote
class Host:
    def run(self, function):
        return function()


def start_sleeper(**options):
    return subprocess.Popen(["sleep", "1000"], **options).pid


def start_sleeper_behind_a_shell():
    return int(subprocess.check_output("sleep 1000 >/dev/null & echo $!", shell=True))


def test_a_killed_actors_subprocesses_end_unless_they_have_their_own_session(runtime):
    victim, bystander = Host.remote(), Host.remote()
    starts = [start_sleeper, start_sleeper_behind_a_shell, lambda: start_sleeper(env={})]
    orphans = ray.get([victim.run.remote(start) for start in starts])
    spared = ray.get([bystander.run.remote(start) for start in starts])
    daemon = ray.get(victim.run.remote(lambda: start_sleeper(start_new_session=True)))
    try:
        os.kill(ray.get(victim.run.remote(os.getpid)), signal.SIGKILL)

        for pid in orphans:
            wait_for_exit(pid)
        ray.get(echo.remote(1))  # The template is done with the orphans once it forks again.
        assert all(map(is_running, [*spared, daemon]))
        ray.shutdown()
        assert is_running(daemon)
    finally:
        os.kill(daemon, signal.SIGKILL)


def test_workers_can_wait_for_their_own_children(runtime):
    def look():
        handlers = [signal.getsignal(number) for number in (signal.SIGCHLD, signal.SIGTERM)]
        return handlers, subprocess.call("exit 3", shell=True)

    assert ray.get(ray.remote(look).remote()) == ([signal.SIG_DFL] * 2, 3)


def test_the_runtime_outlives_the_thread_that_started_it():
    thread = threading.Thread(target=ray.init)
    thread.start()
    thread.join()
    wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"), "it has ended")

    assert ray.is_initialized()
    assert ray.get(Host.remote().run.remote(lambda: 1)) == 1


def test_a_driver_that_blocks_signals_can_still_cancel_and_see_crashes(gate):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGCHLD})
    try:
        ray.init(num_cpus=1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    with pytest.raises(WorkerCrashedError):
        ray.get(ray.remote(max_retries=0)(lambda: os._exit(1)).remote(), timeout=PATIENCE)
    ref = ray.remote(lambda: gate.pass_through()).remote()
    gate.wait_for_arrivals()
    ray.cancel(ref)
    with pytest.raises(TaskCancelledError):
        ray.get(ref, timeout=PATIENCE)


def test_the_drivers_handlers_are_left_alone(tmp_path):
    source = """
        import signal
        import localray as ray

        def handlers():
            return [signal.getsignal(number) for number in signal.valid_signals()]

        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: print(ray.get(ray.remote(lambda: 7).remote())))
        before = handlers()
        ray.init()
        signal.raise_signal(signal.SIGTERM)
        assert handlers() == before
        ray.shutdown()
        assert handlers() == before
    """
    assert run_driver(tmp_path, source) == ("7\n", "")


def test_ctrl_c_during_get_leaves_the_task_and_the_runtime_running(tmp_path):
    source = """
        import os, signal, time
        import localray as ray

        @ray.remote
        def press_ctrl_c(driver):
            while not os.path.exists("waiting"):
                time.sleep(0.005)
            os.killpg(driver, signal.SIGINT)
            while not os.path.exists("interrupted"):
                time.sleep(0.005)
            return "undisturbed"

        ref = press_ctrl_c.options(max_retries=0).remote(os.getpid())
        try:
            os.mkdir("waiting")
            ray.get(ref)
        except KeyboardInterrupt:
            os.mkdir("interrupted")
        print(ray.get(ref))
    """
    assert run_driver(tmp_path, source, start_new_session=True) == ("undisturbed\n", "")


def test_ctrl_c_during_init_leaves_nothing_and_allows_another(tmp_path):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/sitecustomize.py").write_text(
        "import os, time; os.mkdir('starting'); time.sleep(1000)"
    )
    source = """
        import os, signal
        import psutil
        import localray as ray

        try:
            os.environ["PYTHONPATH"] = "slow"
            ray.init()
        except KeyboardInterrupt:
            del os.environ["PYTHONPATH"]
        print(psutil.Process().children(), ray.get(ray.remote(lambda: 7).remote()))
    """
    with start_driver(tmp_path, source) as driver:
        wait_until((tmp_path / "starting").exists, "the runtime is starting")
        driver.send_signal(signal.SIGINT)

        assert driver.communicate(timeout=PATIENCE) == ("[] 7\n", "")


@pytest.mark.parametrize(
    "start, nth_process",
    [
        ("ray.init()", 1),
        ("ray.init(include_dashboard=True, dashboard_port=0)", 2),
        ("Cluster(initialize_head=True)", 1),
    ],
)
def test_ctrl_c_just_as_a_process_is_started_leaves_nothing(tmp_path, start, nth_process):
    source = f"""
        import itertools, os, signal, subprocess
        import psutil
        import localray as ray
        from localray.cluster_utils import Cluster

        class Interrupted(subprocess.Popen):
            numbers = itertools.count(1)

            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                if next(self.numbers) == {nth_process}:
                    signal.raise_signal(signal.SIGINT)

        subprocess.Popen = Interrupted
        try:
            {start}
        except KeyboardInterrupt:
            print(psutil.Process().children(), os.listdir(os.environ["RAY_TMPDIR"]))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    assert run_driver(tmp_path, source) == ("[] []\n", "")


@pytest.mark.parametrize("kind", ["plain", "reentrant"])
def test_no_interrupt_leaves_a_lock_held(tmp_path, kind):
    source = f"""
        import signal
        from localray.core import locks

        lock = locks.{kind}()
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def keep_locking(seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while True:
                with lock:
                    pass

        for number in range(2000):
            try:
                keep_locking(1e-5 + number * 1e-8)
            except KeyboardInterrupt:
                try:
                    lock.__exit__(None, None, None)
                except RuntimeError:
                    continue
            raise AssertionError("it was still held")
    """
    assert run_driver(tmp_path, source) == ("", "")


INTERRUPTED_DRIVER = """
    import itertools, random, signal, sys
    import numpy as np
    import localray as ray

    @ray.remote
    def note(number, *inputs):
        with open("ran", "a") as file:
            file.write(f"{number}\\n")
        return number

    @ray.remote
    def unwrap(refs):
        return ray.get(refs[0])

    @ray.remote
    class Log:
        def __init__(self):
            self.numbers = []

        def note(self, number, *inputs):
            self.numbers.append(number)
            return number

        def read(self):
            return self.numbers

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    def get(refs):
        return ray.get(refs, timeout=20)

    ray.init(num_cpus=2, object_store_memory=2**24)
    log, large, kept, numbers = Log.remote(), np.ones(2**14), [], itertools.count()

    def call(method, *inputs):
        number = next(numbers)
        kept.append((number, method.remote(number, *inputs)))
        return kept[-1][1]

    def share():
        number = next(numbers)
        kept.append((number, ref := ray.put(number)))
        assert get(unwrap.remote([ref])) == number

    steps = [
        lambda: get(call(note)),
        lambda: get(call(log.note)),
        lambda: get([call(note) for _ in range(5)]),
        lambda: ray.wait([call(log.note, call(note)) for _ in range(2)], timeout=20),
        lambda: get(call(log.note, b"x" * 90_000)),
        lambda: get(call(note.options(num_cpus=0.5), ray.put(1))),
        lambda: get(call(note, large)),
        lambda: get(ray.put(large)),
        share,
    ]
    armed = False
    for step in steps:
        step()  # Gets the imports done, which Python itself cannot interrupt safely.
    sys.unraisablehook = lambda _: None  # Where an interrupt lands in a __del__.
    signal.signal(signal.SIGALRM, interrupt)
    interrupts = 0
    while interrupts < 4000:
        step = random.choice(steps)
        try:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5.5, -3))
                step()
            finally:
                armed = False
        except KeyboardInterrupt:
            interrupts += 1

    signal.setitimer(signal.ITIMER_REAL, 0)
    for step in steps:
        step()
    assert get([ref for _, ref in kept]) == [number for number, _ in kept]
    assert get(unwrap.remote([ray.put(large)])).sum() == len(large)
    called = get(log.read.remote())
    assert called == sorted(set(called)), "an actor's calls ran twice, or out of order"
    ran = open("ran").read().split()
    assert len(ran) == len(set(ran)), "a task ran twice"
    assert get(note.options(num_cpus=2).remote(-1)) == -1, "every CPU is free"
"""


def test_interrupts_at_arbitrary_points_break_nothing_and_repeat_nothing(tmp_path):
    assert run_driver(tmp_path, INTERRUPTED_DRIVER) == ("", "")


@pytest.mark.parametrize(
    ("crash", "how"),
    [(lambda: ctypes.string_at(0), "SIGSEGV"), (lambda: os._exit(42), "exit code 42")],
)
def test_a_crash_names_the_task_the_cause_and_the_last_words(runtime, crash, how):
    @ray.remote(max_retries=0)
    def fragile():
        os.write(2, b"about to fall")
        crash()

    with pytest.raises(WorkerCrashedError, match=f"(?s)fragile.*{how}.*about to fall"):
        ray.get(fragile.remote())


def test_a_worker_killed_in_mid_reply_harms_only_its_own_call(tmp_path):
    source = """
        import os, signal, subprocess
        import localray as ray

        @ray.remote(num_returns=100, max_retries=1)
        def reply_at_length(driver):
            if not os.path.exists("tried"):
                os.mkdir("tried")
                os.kill(driver, signal.SIGSTOP)  # So that the reply cannot all be written.
                script = f"sleep 0.3; kill -KILL {os.getpid()}; kill -CONT {driver}"
                subprocess.Popen(script, shell=True, start_new_session=True)
            return [bytes([index]) * 50_000 for index in range(100)]

        values = ray.get(reply_at_length.remote(os.getpid()))
        assert values == [bytes([index]) * 50_000 for index in range(100)]
    """
    assert run_driver(tmp_path, source) == ("", "")


def in_forked_child(function):
    """Fork, and return what the function returns or raises there."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send((type(error).__name__, str(error)))

    with ours, theirs:
        process = context.Process(target=child)
        process.start()
        try:
            assert ours.poll(PATIENCE), "the child hangs"
            return ours.recv()
        finally:
            process.kill()
            process.join()
            process.close()


@pytest.mark.parametrize("in_task", [False, True])
def test_a_forked_child_is_told_why_it_cannot_use_the_connection(runtime, in_task):
    def try_in_children():
        ref, actor = ray.put(np.ones(2**17)), Host.remote()
        uses = [lambda: ray.get(ref), lambda: echo.remote(1), lambda: actor.run.remote(int)]
        outcomes = [in_forked_child(use) for use in uses]
        return outcomes, ray.get(ref).sum(), ray.get(actor.run.remote(int))

    outcomes, *after = (
        ray.get(ray.remote(try_in_children).remote()) if in_task else try_in_children()
    )

    kinds = [ValueError, RuntimeError, ActorHandleNotFoundError]
    assert [kind for kind, _ in outcomes] == [kind.__name__ for kind in kinds]
    assert all("forked" in message for _, message in outcomes)
    assert after == [2**17, 0]


def test_a_forked_child_can_connect_for_itself(runtime):
    def reconnect():
        with ray.init(runtime["address"]):
            return ray.get(echo.remote(7))

    ray.get(echo.remote(1))

    assert in_forked_child(reconnect) == 7
    assert ray.get(echo.remote(1)) == 1


def test_forks_do_not_disturb_calls_that_are_under_way(runtime):
    actor, done = Host.remote(), threading.Event()

    def keep_calling():
        rounds = 0
        while not (rounds and done.is_set()):
            refs = [echo.remote(np.ones(2**14)), actor.run.remote(int)]
            rounds += len(ray.get(refs, timeout=PATIENCE)[0]) == 2**14
        return rounds

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            assert not any(in_forked_child(ray.is_initialized) for _ in range(30))
        finally:
            done.set()
    assert calling.result()


def test_a_forked_child_that_exits_frees_nothing_of_its_parent(tmp_path):
    source = """
        import gc, os, sys
        import numpy as np
        import localray as ray

        @ray.remote
        class Adder:
            def add(self, array):
                return array.sum()

        ref, actor = ray.put(np.ones(2**17)), Adder.remote()
        view = ray.get(ref)
        ray.get(actor.add.remote(ref))
        if not os.fork():
            del ref, actor, view
            gc.collect()
            sys.exit()  # With exit hooks.
        assert os.wait()[1] == 0
        others = [ray.put(np.zeros(2**17)) for _ in range(4)]
        print(ray.get(actor.add.remote(ref)), view.sum())
    """
    stdout, stderr = run_driver(tmp_path, source, env={"PYTHONWARNINGS": "ignore"})

    assert (stdout, stderr) == (f"{2.0**17} {2.0**17}\n", "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_task_can_use_a_process_pool(runtime, method):
    @ray.remote(max_retries=0)
    def use_pool():
        with multiprocessing.get_context(method).Pool(2) as pool:
            return pool.map(abs, [-1, -2, -3]), ray.get(echo.remote(4))

    assert ray.get(use_pool.remote(), timeout=PATIENCE) == ([1, 2, 3], 4)


def test_a_tasks_forked_child_may_exit_the_usual_way(runtime):
    @ray.remote(max_retries=0)
    def fork():
        if not (pid := os.fork()):
            sys.exit(5)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert ray.get([fork.remote() for _ in range(3)], timeout=PATIENCE) == [5] * 3


def test_a_crash_is_reported_although_the_workers_forked_child_lives(runtime, gate):
    @ray.remote(max_retries=0)
    def crash():
        if os.fork():
            gate.wait_for_arrivals()
            os._exit(1)
        gate.pass_through()

    with pytest.raises(WorkerCrashedError):
        ray.get(crash.remote(), timeout=PATIENCE)
    wait_for_exit(gate.arrivals()[0])
