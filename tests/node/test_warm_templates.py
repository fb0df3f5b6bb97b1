"""Workers that keep importing a slow library are soon forked with it already there."""

import os
import signal
import sys

import pytest

import localray as ray
from localray.exceptions import ActorDiedError
from tests.support import PATIENCE, run_driver, wait_until


def fresh_task(body):
    return ray.remote(max_calls=1)(body)


def make_draw():
    def draw():
        was_warm = "numpy.random" in sys.modules
        import numpy.random

        return was_warm, numpy.random.rand(), os.getppid(), os.environ.get("TRAIL")

    return draw


def warm_up(task):
    return wait_until(lambda: (seen := ray.get(task.remote()))[0] and seen, "a worker starts warm")


def test_fresh_workers_start_warm_and_draw_different_numbers(runtime):
    draw = fresh_task(make_draw())
    assert not ray.get(draw.remote())[0]
    warm_up(draw)

    results = ray.get([draw.remote() for _ in range(6)])

    assert len({number for _, number, _, _ in results}) == 6


def test_tasks_that_import_pytest_start_warm(runtime):
    def check():
        was_warm = "_pytest.assertion.rewrite" in sys.modules
        import _pytest.assertion.rewrite  # noqa: F401  As a rewritten `assert` does.

        return (was_warm,)

    assert not ray.get(fresh_task(check).remote())[0]
    assert warm_up(fresh_task(check))


def test_a_warm_worker_gets_its_variables_once(monkeypatch):
    monkeypatch.setenv("TRAIL", "a")
    ray.init(num_cpus=1, runtime_env={"env_vars": {"TRAIL": "${TRAIL}b"}})

    assert warm_up(fresh_task(make_draw()))[3] == "ab"


def test_a_setup_hook_runs_before_any_library_is_imported():
    def hook():
        os.environ["TRAIL"] = str("numpy" in sys.modules)

    ray.init(num_cpus=1, runtime_env={"worker_process_setup_hook": hook})
    draw = fresh_task(make_draw())

    assert [ray.get(draw.remote())[3] for _ in range(5)] == ["False"] * 5


def test_another_thread_count_starts_cold(runtime):
    draw = fresh_task(make_draw())
    warm_up(draw)

    assert not ray.get(draw.options(num_cpus=2).remote())[0]
    assert warm_up(draw.options(num_cpus=2))


def test_a_burst_of_actors_imports_only_a_few_times(tmp_path):
    stdout, _ = run_driver(
        tmp_path,
        """
        import os
        import numpy
        import localray as ray

        @ray.remote
        class Worker:
            def parent(self):
                return os.getppid(), numpy.ones(2).sum()

        parents = ray.get([actor.parent.remote() for actor in [Worker.remote() for _ in range(30)]])
        print(parents.count(parents[0]))
        """,
    )

    assert int(stdout) < 15


def test_the_death_of_a_warm_template_costs_only_its_workers(runtime):
    @ray.remote
    class Idle:
        def parent(self):
            return os.getppid()

    cold = Idle.remote()
    ray.get(cold.parent.remote())
    draw = fresh_task(make_draw())
    warm_up(draw)
    warm = Idle.remote()

    os.kill(ray.get(warm.parent.remote()), signal.SIGKILL)

    with pytest.raises(ActorDiedError, match="template"):
        wait_until(lambda: not ray.get(warm.parent.remote()), "the actor has died")
    assert ray.get(cold.parent.remote(), timeout=PATIENCE)
    assert warm_up(draw)


def test_a_library_that_starts_a_thread_is_not_preloaded(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import threading, time\n"
        "threading.Thread(target=time.sleep, args=(60,), daemon=True).start()\n"
    )
    stdout, _ = run_driver(
        tmp_path,
        """
        import sys
        import localray as ray

        @ray.remote(max_calls=1)
        def was_warm():
            found = "torch" in sys.modules
            import torch
            return found

        print([ray.get(was_warm.remote()) for _ in range(6)])
        """,
    )

    assert stdout.strip() == str([False] * 6)
