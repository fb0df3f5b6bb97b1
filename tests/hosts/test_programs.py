"""Whole programs, and the tools that look at them, on hosts that share no disk."""

import importlib.util
import json
import os
import re
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import localray as ray
from localray import tune
from localray.core.real_ray import ALIAS_DIRECTORY
from localray.shipping import paths
from tests.commands import as_json, run
from tests.hosts.lab import need_namespaces
from tests.hosts.support import Counter, call, noise, on
from tests.support import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def laptop(lab):
    """It has no node, and the cluster's only one cannot see its files."""
    need_namespaces()
    lab.host("head").start()
    host = lab.host("laptop")
    host.variables["RAY_ADDRESS"] = lab.address
    return host


def run_project(host, files):
    for name, text in files.items():
        (host.temp / name).parent.mkdir(parents=True, exist_ok=True)
        (host.temp / name).write_text(textwrap.dedent(text))
    return host.run(sys.executable, "main.py")


def test_the_modules_beside_a_script_follow_it(laptop):
    main = """
        import importlib, traceback
        import localray as ray
        import helpers, src.steps

        def load(name):
            return importlib.import_module(name).NAME

        there = ray.remote(load)
        box = ray.get(ray.remote(helpers.Box).remote().copy.remote())
        print(type(box) is helpers.Box, ray.get(ray.remote(src.steps.double).remote(2)))
        print(ray.get([there.remote(name) for name in ("models.deep.net", "this")]))
        for failing in (ray.remote(helpers.fail).remote(), *map(there.remote, ["huge", "notes"])):
            try:
                ray.get(failing)
            except Exception as error:
                print(error)
    """
    helpers = """
        class Box:
            def copy(self):
                return Box()

        def fail():
            raise KeyError("the line" + " is shown")
    """
    output = run_project(
        laptop,
        {
            "main.py": main,
            "helpers.py": helpers,
            "src/steps.py": "def double(number): return 2 * number",
            "models/__init__.py": "NAME = 'models'",
            "models/deep/net.py": "from .. import NAME",
            "this.py": "NAME = 'not the standard one'",
            "huge.py": "#" * 2**24 + "\nNAME = 'huge'",
            "notes/private.py": "",
        },
    )

    assert output.startswith("True 4\n['models', 'not the standard one']\n")
    assert '"the line" + " is shown"' in output
    assert "too large" in output and 'runtime_env={"working_dir": "."}' in output
    assert "No module named 'notes'" in output


def test_working_dir_brings_data_files_and_nothing_that_it_excludes(laptop):
    main = """
        import importlib.util
        import localray as ray
        import helpers

        ray.init(runtime_env={"working_dir": ".", "excludes": ["secret.py"]})
        print(ray.get(ray.remote(helpers.read).remote()))
        print(ray.get(ray.remote(lambda: importlib.util.find_spec("secret")).remote()))
    """
    files = {"helpers.py": "def read(): return open('data/a.txt').read()", "data/a.txt": "facts"}

    assert run_project(laptop, {"main.py": main, "secret.py": "", **files}) == "facts\nNone\n"


def test_another_host_uses_its_own_copy_of_the_alias():
    theirs = b"/Users/me/venv/lib/python3.12/site-packages/localray/compat/site"

    assert paths.for_worker([theirs], is_with_driver=False)[0] == ALIAS_DIRECTORY


def test_tune_uses_shared_storage_and_refuses_any_other(lab, tmp_path):
    need_namespaces()
    head, _ = lab.cluster("head", "other")
    ray.init()

    def trainable(config):
        Path("saved").mkdir()
        Path("saved/host").write_text(os.uname().nodename)
        tune.report({"x": config["x"]}, checkpoint=tune.Checkpoint.from_directory("saved"))

    def fit(storage):
        return tune.Tuner(
            tune.with_resources(trainable, {"cpu": 1, "other": 1}),
            param_space={"x": tune.grid_search([1, 2, 3])},
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()

    best = fit(tmp_path).get_best_result("x", "max")
    assert (best.config, Path(best.checkpoint.path, "host").read_text()) == ({"x": 3}, "other")

    with pytest.raises(tune.TuneError, match="on other does not see"):
        fit(head.temp / "runs")


def test_a_generator_on_another_host_stays_within_its_limit(lab, gate):
    _, other = lab.cluster("head", "other")
    ray.init()

    @ray.remote(_generator_backpressure_num_objects=2, **on(other))
    def produce():
        for number in range(8):
            gate.arrive()
            yield noise(1) + number if number % 2 else number

    stream = produce.remote()
    for taken in range(6):
        gate.wait_for_arrivals(taken + 2)
        assert not ray.wait([stream.completed()], timeout=0.01)[0]
        assert len(gate.arrivals()) == taken + 2
        assert np.array_equal(ray.get(next(stream)), noise(1) + taken if taken % 2 else taken)
    assert len(list(stream)) == 2


def test_the_tools_see_every_host_from_one_with_no_node(lab, gate, monkeypatch):
    head, other = lab.cluster("head", "other")
    laptop = lab.host("laptop")
    if laptop.prefix:
        laptop.shun(other)
    laptop.enter()
    monkeypatch.setenv("RAY_ADDRESS", lab.address)
    ray.init()
    counter = Counter.options(**on(other)).remote()
    pid = ray.get(counter.call.remote(lambda: print("from afar") or os.getpid()))
    held = counter.call.remote(gate.pass_through)
    waiting = call.options(**on(head)).remote(repr, held)
    gate.wait_for_arrivals()

    status = run("status")
    assert status.count("alive") == 2 and status.count("% busy") == 2 and other.ip in status
    wait_until(lambda: f"worker-{pid}.out" in run("logs"), "the output is there")
    assert run("logs", "worker", "--pid", pid) == "from afar\n"
    assert "pass_through" in json.dumps(as_json("stack", "--pid", pid))
    assert "Counter.call" in run("explain", waiting.hex())
    gate.open()
    assert ray.get(waiting) == "None"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_the_example_trains_one_model_across_hosts(lab):
    need_namespaces()
    head, _ = lab.cluster("head", "other")

    output = head.run(sys.executable, EXAMPLES / "train_digits.py")

    runs = re.findall(r"(\d) gangs? on (?:head, other|other, head): accuracy (\S+)", output)
    (one, undisturbed), (two, interrupted) = runs
    assert (one, two) == ("1", "2") and float(interrupted) == float(undisturbed) > 0.9
