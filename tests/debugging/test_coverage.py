"""coverage.py and pytest-cov count the lines that ran in workers."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import PATIENCE, own_temp_folder, run_driver

LIBRARY = """\
import os, time
import localray as ray

@ray.remote
def sign(x):
    if x < 0:
        return -1  # never
    return ray.get(nested.remote())

@ray.remote
def nested():
    return 1

@ray.remote(max_concurrency=2)
class Busy:
    def __init__(self):
        self.name = 'busy'

    def stay(self, path):
        open(path, "w").close(); time.sleep(1000)

    def crash(self):
        os._exit(1)  # never

@ray.remote
class Streamer:
    async def items(self):
        yield 1

@ray.remote
def linger(path):
    open(path, "w").close(); time.sleep(1000)

def wait_for(path):
    while True:
        time.sleep(0.01)
        if os.path.exists(path):
            return

def work():
    ray.init(num_cpus=2)
    assert ray.get(sign.remote(1)) == 1
    assert len(list(Streamer.remote().items.remote())) == 1
    busy = Busy.remote()
    busy.stay.remote("staying")
    wait_for("staying")
    ray.kill(busy)
"""
NEVER = [number for number, line in enumerate(LIBRARY.splitlines(), 1) if "# never" in line]
LINGER = 1 + LIBRARY.splitlines().index("def linger(path):") + 1


@pytest.fixture
def run(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/library.py").write_text(LIBRARY)

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stdout

    return run


def report(directory):
    return json.loads((directory / "coverage.json").read_text())["files"]["package/library.py"]


def test_coverage_run_counts_calls_that_finished_were_killed_or_were_shut_down(run, tmp_path):
    (tmp_path / "main.py").write_text(
        "from package.library import *\nwork()\nlinger.remote('here')\nwait_for('here')\n"
    )

    run("coverage", "run", "--source=package", "main.py")
    run("coverage", "json", "-q")

    assert report(tmp_path)["missing_lines"] == NEVER


def test_pytest_cov_counts_branches_though_the_runtime_outlasts_its_report(run, tmp_path):
    (tmp_path / ".coveragerc").write_text("[run]\nbranch = True\nrelative_files = True\n")
    (tmp_path / "test_it.py").write_text(
        "from package.library import work\n"
        "def test_it(monkeypatch, tmp_path):\n"
        "    monkeypatch.chdir(tmp_path)\n"
        "    work()\n"
    )

    coverage = ("-p", "pytest_cov.plugin", "--cov=package", "--cov-report=json")
    run("pytest", *coverage, own_temp_folder(tmp_path))

    assert report(tmp_path)["missing_lines"] == [*NEVER, LINGER]
    assert [6, 8] in report(tmp_path)["executed_branches"]


def test_without_coverage_no_process_loads_anything_for_debugging(tmp_path):
    source = """
        import sys, localray as ray

        def loaded():
            ours = ("coverage", "pdb", "localray.debugging", "localray.local")
            return sys.gettrace(), [name for name in sys.modules if name.startswith(ours)]

        print(ray.get(ray.remote(loaded).remote()), loaded())
        """

    assert run_driver(tmp_path, source)[0] == "(None, []) (None, [])\n"


# Each hides one of coverage.py's private names from localray: in the driver, or else in workers.
VANISHINGS = {
    "driver": "del coverage.files.relative_directory",
    "start": "patch_workers('del coverage.collector.Collector.use_data')",
    "report": "patch_workers('del coverage.collector.Collector.flush_data')",
}


@pytest.mark.parametrize("vanishing", VANISHINGS.values(), ids=VANISHINGS)
def test_a_coverage_that_lacks_a_private_name_is_reported_and_calls_still_work(tmp_path, vanishing):
    source = f"""
        import os, pathlib, coverage, localray as ray

        def patch_workers(line):
            pathlib.Path("sitecustomize.py").write_text("import coverage; " + line)
            os.environ["PYTHONPATH"] = os.getcwd()

        coverage.Coverage(data_file=None).start()
        {vanishing}
        ray.init(num_cpus=1)
        print([ray.get(ray.remote(lambda x: -x).remote(x)) for x in (1, 2)])
        """

    output, errors = run_driver(tmp_path, source)

    assert output == "[-1, -2]\n"
    assert "lines are not counted" in errors and "has no attribute" in errors
