"""Workers that keep importing a slow library are soon forked with it already there."""

import importlib
import os
import signal
import sys
from textwrap import dedent

import pytest

import localray as ray
from localray.exceptions import ActorDiedError
from localray.node.orphans import WORKER_MARK
from tests.support import PATIENCE, run_driver, wait_until

STAND_IN_HEADER = f"""
import os, pathlib, threading, time
IMPORTED_BY = os.getpid()
IS_TEMPLATE = {WORKER_MARK!r} not in os.environ
"""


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


def test_preload_modules_are_there_in_the_first_worker_if_they_are_safe_to_fork(runtime):
    @ray.remote(runtime_env={"preload_modules": ["numpy.random", "colorsys", "numpy.nothing"]})
    def loaded():
        return "numpy.random" in sys.modules, "colorsys" in sys.modules

    assert ray.get(loaded.remote()) == (True, False)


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


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Writes the modules of a package that takes the place of a fork-safe library."""

    def write(**modules):
        (tmp_path / "joblib").mkdir()
        for name, source in modules.items():
            (tmp_path / "joblib" / f"{name}.py").write_text(STAND_IN_HEADER + dedent(source))
        monkeypatch.syspath_prepend(tmp_path)

    return write


def make_importer():
    def importers(*names):
        """For each module: None if this worker had to import it, or else the pid that did."""
        pids = [importlib.import_module(name).IMPORTED_BY for name in names]
        return [None if pid == os.getpid() else pid for pid in pids]

    return ray.remote(max_calls=1, max_retries=0)(importers)


def wait_until_warm(task, *names):
    return wait_until(
        lambda: (pids := ray.get(task.remote(*names)))[0] and pids, f"a worker has {names[0]}"
    )


def test_a_warmer_template_imports_only_what_is_new(stand_in):
    stand_in(__init__="", _lazy="")
    ray.init(num_cpus=1)
    importers = make_importer()
    (first,) = wait_until_warm(importers, "joblib")

    lazy, package = wait_until_warm(importers, "joblib._lazy", "joblib")

    assert package == first != lazy


@pytest.mark.parametrize(
    "fault", ["threading.Thread(target=time.sleep, args=(60,), daemon=True).start()", "os._exit(1)"]
)
def test_a_bad_import_does_not_cost_the_template_before_it(stand_in, fault):
    stand_in(__init__="", _bad=f"if IS_TEMPLATE: {fault}")
    ray.init(num_cpus=1)
    importers = make_importer()
    (first,) = wait_until_warm(importers, "joblib")

    seen = [ray.get(importers.remote("joblib", "joblib._bad")) for _ in range(5)]

    assert seen == [[first, None]] * 5


def test_a_template_stops_short_of_an_import_that_starts_a_thread(stand_in):
    stand_in(
        __init__="", _pool="threading.Thread(target=time.sleep, args=(60,), daemon=True).start()"
    )
    ray.init(num_cpus=1)

    assert wait_until_warm(make_importer(), "joblib", "joblib._pool")[1] is None


def test_workers_wait_for_a_template_that_takes_longer_than_their_start_timeout(stand_in, capfd):
    parts = {f"part{number}": "time.sleep(0.5 * IS_TEMPLATE)" for number in range(10)}
    stand_in(__init__=f"from . import {', '.join(parts)}", **parts)
    ray.init(num_cpus=1, _system_config={"worker_register_timeout_seconds": 3})
    importers = make_importer()

    seen = [ray.get(importers.remote("joblib"))[0] for _ in range(3)]

    assert seen[2]
    ray.shutdown()
    assert not capfd.readouterr().err


def test_a_burst_of_actors_waits_for_the_first_ones_to_finish_a_slow_import(stand_in):
    class ImportedOnLoad:
        def __reduce__(self):
            return importlib.import_module, ("joblib",)

    @ray.remote
    class Model:
        library = ImportedOnLoad()

        def started_cold(self):
            return os.getpid() == self.library.IMPORTED_BY

    stand_in(__init__="time.sleep(0 if IS_TEMPLATE else 5)")
    ray.init(num_cpus=1)

    actors = [Model.remote() for _ in range(12)]

    assert sum(ray.get([actor.started_cold.remote() for actor in actors])) <= 5


HANG_UNTIL_RELEASED = """
    here = pathlib.Path(__file__).parent
    while IS_TEMPLATE and not (here / "released").exists():
        (here / "hanging").touch()
        time.sleep(0.01)
"""


def test_a_stuck_template_is_explained_and_bypassed_until_it_is_ready(stand_in, tmp_path, capfd):
    stand_in(__init__="from . import disk", disk=HANG_UNTIL_RELEASED)
    ray.init(num_cpus=1, _system_config={"worker_register_timeout_seconds": 3})
    importers = make_importer()

    assert [ray.get(importers.remote("joblib"), timeout=PATIENCE) for _ in range(5)] == [[None]] * 5

    (tmp_path / "joblib" / "released").touch()
    assert wait_until_warm(importers, "joblib")
    ray.shutdown()
    errors = capfd.readouterr().err
    assert errors.count("The last module that it began to import is joblib.disk.") == 1
    assert "killed" not in errors


def test_workers_that_wait_for_a_template_do_not_hold_up_other_kinds(stand_in, tmp_path):
    @ray.remote
    class Idle:
        def ping(self):
            return True

    stand_in(__init__=HANG_UNTIL_RELEASED)
    ray.init(num_cpus=2)
    importers = make_importer()
    for _ in range(2):
        ray.get(importers.remote("joblib"))
    waiting = [Idle.remote() for _ in range(6)]
    wait_until((tmp_path / "joblib" / "hanging").exists, "the template is importing")

    other = Idle.options(runtime_env={"env_vars": {"KIND": "other"}}).remote()

    assert ray.get(other.ping.remote(), timeout=PATIENCE)
    (tmp_path / "joblib" / "released").touch()
    assert all(ray.get([actor.ping.remote() for actor in waiting], timeout=PATIENCE))


def test_a_warm_worker_trains_a_torch_model_without_importing_anything_of_torch():
    pytest.importorskip("torch")

    @ray.remote(max_calls=1, num_cpus=2)
    def train():
        before = set(sys.modules)
        import torch

        model = torch.nn.Linear(4, 1)
        first_weight = model.weight[0, 0].item()
        optimizer = torch.optim.Adam(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4, num_workers=1):
            model(batch).sum().backward()
            optimizer.step()
        return {
            "imported": [name for name in sys.modules.keys() - before if name.startswith("torch")],
            "first_weight": first_weight,
            "threads": torch.get_num_threads(),
            "has_cuda_context": torch.cuda.is_initialized(),
        }

    ray.init(num_cpus=2)
    cold, _ = ray.get([train.remote(), train.remote()])
    warm = ray.get([train.remote() for _ in range(3)])

    assert "torch._dynamo" in cold["imported"]
    assert [run["imported"] for run in warm] == [[]] * 3
    assert len({run["first_weight"] for run in warm}) == 3
    assert {run["threads"] for run in warm} == {cold["threads"]}
    assert not any(run["has_cuda_context"] for run in warm)
