"""What docs/limits.md promises. Each program runs under a cap on every process's memory."""

import pickle
import signal
import textwrap
from pathlib import Path

import psutil
import pytest

from tests.support import PATIENCE, run_driver, start_driver, wait_until

CAPPED = """
import resource, sys
import localray as ray
from localray.client.calls import generator_items
from localray.client.waiting import backlog

resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20,) * 2)
ray.init("local", num_cpus=1)

def refusal(attempt):
    try:
        attempt()
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def shrink_backlog(budget, patience):
    backlog._LEAST_BUDGET, backlog._MEMORY_SHARE, backlog._PATIENCE = budget, 0, patience
"""


@pytest.fixture
def run_capped(tmp_path):
    def run(source):
        return run_driver(tmp_path, CAPPED + textwrap.dedent(source), env={"OMP_NUM_THREADS": "1"})

    return run


def test_what_is_too_large_or_too_deep_is_refused_and_the_runtime_lives_on(run_capped):
    stdout, _ = run_capped("""
        import itertools
        from localray import tune

        @ray.remote
        def f(*args):
            return len(args)

        deep, loop = [], {}
        for _ in range(200_000):
            deep = [deep]
        loop["again"] = loop
        for attempt in (
            lambda: ray.put(deep),
            lambda: f.remote(deep),
            lambda: f.options(name="x" * 2**21),
            lambda: f.options(resources={"x" * 2**21: 1}),
            lambda: f.options(num_returns=2**40),
            lambda: f.options(memory=10**400),
            lambda: tune.choice(range(10**12)),
            lambda: tune.grid_search(itertools.count()),
            lambda: tune.Tuner(print, param_space=loop).fit(),
        ):
            print(refusal(attempt)[:300])
        print(ray.get(f.remote()))
    """)

    *refusals, answer = stdout.splitlines()
    phrases = ["nested too deeply"] * 2 + ["1,000,000 characters"] * 2 + ["cannot exceed"] * 2
    phrases += ["1,000,000 values"] * 2 + ["100 levels"]
    for text, phrase in zip(refusals, phrases, strict=True):
        assert phrase in text
    assert answer == "0"


def test_chains_of_refs_and_of_failures_have_no_limit(run_capped):
    stdout, _ = run_capped("""
        @ray.remote
        def invert(x):
            return 1 / x

        nest, chain = ray.put(0), invert.remote(0)
        for _ in range(3000):
            nest, chain = ray.put([nest]), invert.remote(chain)
        for _ in range(3000):
            (nest,) = ray.get(nest)
        print(ray.get(nest), len(refusal(lambda: ray.get(chain))) < 2000)
    """)

    assert stdout.split() == ["0", "True"]


def test_many_small_arguments_or_results_cannot_overfill_a_message(run_capped):
    stdout, _ = run_capped("""
        from localray.protocol import wire

        @ray.remote
        def count(*args, **kwargs):
            return len(args) + len(kwargs)

        @ray.remote(num_returns=20)
        def results():
            from localray.worker import replies
            replies.MOST_INLINE = 10**6
            return [bytes(90_000)] * 20

        wire.MAX_FRAME = 10**6
        texts = [f"{number:20000}" for number in range(100)]
        print(ray.get([count.remote(*texts), count.remote(*texts, last=1)]))
        print(refusal(lambda: ray.get(results.remote())))
    """)

    assert stdout.startswith("[100, 101]")
    assert "The 20 results add up to 1.717 MiB" in stdout


@pytest.mark.parametrize("submitter", ["flood(step.remote)", "ray.get(nested.remote())", "actor()"])
def test_a_submitter_that_outruns_its_workers_is_slowed(run_capped, submitter):
    stdout, _ = run_capped(f"""
        import time
        from localray.driver.access import running

        @ray.remote
        def step(ballast):
            time.sleep(0.0002)

        @ray.remote
        class Stepper:
            def step(self, ballast):
                time.sleep(0.0002)

        def flood(submit):
            shrink_backlog(2**23, patience=30)
            most = 0
            for _ in range(3000):
                submit(bytes(20_000))
                most = max(most, len(running().tasks.unfinished))
            return most

        @ray.remote
        def nested():  # It has the only CPU, which its children need.
            return flood(step.remote)

        def actor():
            return flood(Stepper.remote().step.remote)

        print({submitter})
    """)

    assert int(stdout) < 1300


def test_a_submitter_whose_calls_never_finish_is_refused_until_they_do(run_capped):
    stdout, _ = run_capped("""
        shrink_backlog(2**26, patience=0.2)

        @ray.remote
        def f(*args):
            return "fine"

        stuck, refs = f.options(resources={"absent": 1}), []

        def flood():
            while True:
                refs.append(stuck.remote(bytes(20_000)))

        print(refusal(flood))
        for ref in refs:
            ray.cancel(ref)
        print(ray.get(f.remote()))
    """)

    refusal, answer = stdout.splitlines()
    assert refusal.startswith("PendingCallsLimitExceeded: Cannot submit f")
    assert "64 MiB" in refusal and "wait()" in refusal
    assert answer == "fine"


def test_an_endless_generator_waits_for_its_reader(run_capped):
    stdout, stderr = run_capped("""
        import itertools, time

        generator_items._MOST_UNREAD_BYTES = 2**20

        @ray.remote
        def count():
            for number in itertools.count():
                yield number, bytes(1000)

        stream = count.remote()
        while not stream._stream.is_held_up:
            time.sleep(0.01)
        print(len(stream._stream.unread))
        print(all(ray.get(next(stream))[0] == number for number in range(12_000)))
        ray.cancel(stream)
    """)

    unread, in_order = stdout.split()
    assert int(unread) <= 20_001 and in_order == "True"
    assert "A generator is paused" in stderr


@pytest.mark.parametrize("is_frozen", [False, True], ids=["unread", "frozen"])
def test_print_waits_for_a_driver_that_cannot_show_it_and_loses_nothing(tmp_path, gate, is_frozen):
    lines, progress = 2000, tmp_path / "progress"
    progress.touch()
    source = f"""
        import pickle

        @ray.remote
        def shout(gate):
            gate.pass_through()
            with open("progress", "ab", 0) as progress:
                for number in range({lines}):
                    print(number, "x" * 10_000)
                    progress.write(b".")

        ray.get(shout.remote(pickle.loads({pickle.dumps(gate)!r})))
    """

    env = {"PYTHONPATH": str(Path(__file__).parents[2])}  # For the gate.
    with start_driver(tmp_path, CAPPED + textwrap.dedent(source), env=env) as driver:
        try:
            worker = psutil.Process(*gate.wait_for_arrivals())
            if is_frozen:
                driver.send_signal(signal.SIGSTOP)
            gate.open()
            wait_until(lambda: progress.stat().st_size > 400, "the window is full")
            printed = wait_until(lambda: stands_still(worker, progress), "the worker waits")
            driver.send_signal(signal.SIGCONT)
            stdout, _ = driver.communicate(timeout=PATIENCE)
        finally:
            driver.kill()

    assert printed < lines / 4
    assert [int(line.split()[2]) for line in stdout.splitlines()] == list(range(lines))


def stands_still(worker, progress):
    """How far it has come, if it then uses no time for a while."""
    size = progress.stat().st_size
    return worker.cpu_percent(0.2) == 0 and size == progress.stat().st_size and size
