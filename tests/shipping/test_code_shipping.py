"""Code reaches workers from wherever it was defined, and in its latest version."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import localray as ray
from tests.support import PATIENCE, run_driver

CHECKOUT = Path(__file__).parents[2]

PROGRAM = """
import dataclasses
import localray as ray

@dataclasses.dataclass
class Point:
    x: int

class Refusal(Exception):
    pass

def scale(point):
    return Point(point.x * FACTOR)

@ray.remote
def task(point, function):
    return function(scale(point))

@ray.remote
class Keeper:
    def refuse(self, point):
        raise Refusal(scale(point))

FACTOR = 2
assert ray.get(task.remote(Point(1), lambda point: Point(point.x + 1))) == Point(3)
try:
    ray.get(Keeper.remote().refuse.remote(Point(2)))
except Refusal as error:
    print("refused", error.cause.args == (Point(4),))

"""


def python(directory, *arguments, input=""):
    """Run an interpreter to its end, and return all that it wrote."""
    finished = subprocess.run(
        [sys.executable, *arguments],
        cwd=directory,
        input=input,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert finished.returncode == 0, finished.stdout
    assert "Traceback" not in finished.stdout, finished.stdout
    return finished.stdout


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))


@pytest.mark.parametrize(
    "arguments", [["app.py"], ["-m", "app"], ["-c", PROGRAM]], ids=["file", "module", "command"]
)
def test_a_program_with_no_main_guard_runs_once(tmp_path, arguments):
    write(tmp_path / "app.py", PROGRAM)

    assert python(tmp_path, *arguments) == "refused True\n"


def test_a_repl_can_define_and_redefine_tasks(tmp_path):
    again = "task = ray.remote(lambda: 'second' + ' version')\nray.get(task.remote())\n"

    output = python(tmp_path, "-i", input=PROGRAM + again)

    assert "refused True" in output
    assert "second version" in output


NOTEBOOK = """
    import collections, json, os, sys
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=os.environ["RAY_TMPDIR"] + "/kernel")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=30)
    shown = collections.defaultdict(str)

    def run(cell, until):
        id = client.execute(cell)
        while until not in "".join(shown.values()):
            message = client.get_iopub_msg(timeout=30)
            assert message["msg_type"] != "error", message["content"]
            if message["msg_type"] == "stream":
                shown[message["parent_header"].get("msg_id")] += message["content"]["text"]
        return id

    try:
        ids = [run(*cell) for cell in json.loads(os.environ["CELLS"])]
        print(json.dumps([shown[id] for id in ids]))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
"""


def run_notebook(directory, *cells):
    """Each cell comes with a text to wait for. Returns what is shown below each."""
    homes = dict.fromkeys(("IPYTHONDIR", "JUPYTER_DATA_DIR"), str(directory / "jupyter"))
    stdout, _ = run_driver(directory, NOTEBOOK, env={"CELLS": json.dumps(cells), **homes})
    return json.loads(stdout)


def test_a_notebook_runs_redefined_tasks_and_shows_output_below_the_running_cell(tmp_path):
    cell = "@ray.remote\ndef task():\n    print('version {}')\n\nray.get(task.remote())"

    shown = run_notebook(
        tmp_path,
        (PROGRAM, "refused True"),
        (cell.format(1), "version 1"),
        (cell.format(2), "version 2"),
        ("print('awaited', await ray.remote(lambda: 7).remote())", "awaited 7"),
    )

    assert "version 1" in shown[1]
    assert "version 2" in shown[2]


@pytest.mark.parametrize("namesake", [False, True])
def test_a_test_module_travels_under_pytests_importlib_mode(tmp_path, monkeypatch, namesake):
    if namesake:  # As when some library has installed a package of the same name.
        write(tmp_path / "site/suite/__init__.py", "")
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}{os.pathsep}{CHECKOUT}")
    source = """
        import localray as ray

        class Box:
            pass

        def helper():
            return {!r}, Box()

        def test_it():
            name, box = ray.get(ray.remote(helper).remote())
            assert name == helper()[0] and isinstance(box, Box)
            assert ray.get(ray.remote(lambda function: function()[0]).remote(helper)) == name
    """
    for name in ("first", "second-suite"):
        write(tmp_path / "suite" / name / "test_same.py", source.format(name))

    assert "2 passed" in python(tmp_path, "-m", "pytest", "-q", "--import-mode=importlib")


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A directory for modules, which are forgotten after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("shipped")]:
        del sys.modules[name]


@pytest.mark.init(num_cpus=1)
def test_a_path_added_after_init_reaches_running_workers(runtime, library):
    apply = ray.remote(lambda function: function())
    ray.get(apply.remote(int))
    write(library / "one/shipped_eager.py", "def answer(): return 1")
    write(library / "two/shipped_lazy.py", "ANSWER = 2")

    sys.path.insert(0, str(library / "one"))
    assert ray.get(apply.remote(importlib.import_module("shipped_eager").answer)) == 1
    sys.path.append(str(library / "two"))
    assert ray.get(ray.remote(lambda: __import__("shipped_lazy").ANSWER).remote()) == 2


def test_a_path_appended_after_init_shadows_nothing_in_workers(library):
    for place in ("early", "late"):
        write(library / place / "shipped_twice.py", f"def place(): return {place!r}")
    sys.path.insert(0, str(library / "early"))
    ray.init()
    sys.path.append(str(library / "late"))

    place = importlib.import_module("shipped_twice").place

    assert ray.get(ray.remote(lambda: place()).remote()) == place()


def test_a_module_loaded_from_a_file_travels_by_value(runtime, library):
    write(library / "plugin.py", "OFFSET = 5\ndef shift(value): return value + OFFSET")
    spec = importlib.util.spec_from_file_location("shipped_plugin", library / "plugin.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    assert ray.get(ray.remote(module.shift).remote(1)) == 6


@pytest.mark.init(num_cpus=1)
def test_functions_of_one_name_are_told_apart_by_content(runtime):
    def define(value):
        return ray.remote(lambda: value)

    old, new = define("old"), define("new")

    assert ray.get([old.remote(), new.remote(), old.remote()]) == ["old", "new", "old"]


def test_renew_workers_brings_in_a_reloaded_module_and_spares_running_work(runtime, library, gate):
    @ray.remote
    class Steady:
        def pid(self):
            return os.getpid()

    write(library / "shipped_lib.py", "def version(): return 'old'")
    sys.path.insert(0, str(library))
    module = importlib.import_module("shipped_lib")
    version, actor = ray.remote(lambda: module.version()), Steady.remote()
    assert set(ray.get([version.remote() for _ in range(20)])) == {"old"}
    pid = ray.get(actor.pid.remote())
    running = ray.remote(max_retries=0)(lambda: gate.pass_through() or "finished").remote()
    gate.wait_for_arrivals()

    write(library / "shipped_lib.py", "def version(): return 'newer'")
    importlib.reload(module)
    ray.util.renew_workers()

    assert set(ray.get([version.remote() for _ in range(20)])) == {"newer"}
    gate.open()
    assert ray.get([running, actor.pid.remote()]) == ["finished", pid]
    assert set(ray.get([version.remote() for _ in range(20)])) == {"newer"}


def test_definitions_outlive_a_runtime_but_refs_and_handles_do_not():
    @ray.remote
    class Doubler:
        def double(self, value):
            return ray.get(double.remote(value))

    double = ray.remote(lambda value: 2 * value)
    variant = double.options(num_cpus=0)
    earlier = []
    for number in range(3):
        with ray.init(num_cpus=1):
            actor = Doubler.remote()
            refs = [double.remote(number), variant.remote(number), actor.double.remote(number)]
            assert ray.get(refs) == [2 * number] * 3
            for old_ref, old_actor in earlier:
                for use in (ray.get, double.remote, lambda ref: ray.put([ref])):
                    with pytest.raises(ValueError, match="shutdown"):
                        use(old_ref)
                with pytest.raises(ray.exceptions.ActorHandleNotFoundError, match="shutdown"):
                    old_actor.double.remote(1)
            earlier.append((refs[0], actor))


@pytest.mark.init(num_cpus=1)
def test_thousands_of_distinct_functions_each_run_their_own_code(runtime):
    functions = [ray.remote(lambda index=index: index) for index in range(2500)]

    for _ in range(2):  # The second time, the worker has had to forget most of them.
        assert ray.get([function.remote() for function in functions]) == list(range(2500))
