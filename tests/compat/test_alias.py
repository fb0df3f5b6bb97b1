"""`import ray` as a name for localray. It cannot be undone, so each test uses a child process."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import localray
from localray.core.version import __version__
from tests.support import PATIENCE, run_driver

PACKAGE = Path(localray.__file__).parent
RUN = [sys.executable, "-m", "localray", "run"]
MIXED = "both localray and the real Ray"


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def aliased(source, **options):
    return run(*RUN, sys.executable, "-c", textwrap.dedent(source), **options).stdout


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


@pytest.fixture(autouse=True)
def other_ray(tmp_path, monkeypatch):
    """Every test runs beside an installed Ray, of which this has the outline."""
    site = tmp_path / "site"
    write(site / "ray/__init__.py", "import ray._raylet")
    for module in ("_raylet", "rllib", "tune"):
        write(site / f"ray/{module}.py")
    write(site / "ray-1.0.dist-info/METADATA", "Name: ray\nVersion: 1.0\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(PACKAGE.parent)]))
    monkeypatch.chdir(tmp_path)
    return site


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of the package, which a test may change."""
    copy = shutil.copytree(PACKAGE, tmp_path / "checkout/localray")
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))
    return copy


def test_ray_is_localray_in_every_process_below():
    check = (
        "import importlib.metadata as m, ray, localray;"
        "print(ray is localray, ray.__version__, m.version('ray'))"
    )
    result = run(*RUN, "sh", "-c", 'cd / && "$0" -c "$1"', sys.executable, check)
    assert (result.stdout, result.stderr) == ("True 2.61.0 2.61.0\n", "")


def test_the_ray_executable_is_the_localray_command():
    assert run(*RUN, "ray", "--version").stdout == f"localray, version {__version__}\n"
    assert "Run COMMAND" in run(*RUN, "ray", "--help").stdout


def test_the_alias_finds_a_localray_that_is_not_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    source = "import os; os.chdir('/'); import ray; print(ray.__file__)"
    result = run(*RUN, sys.executable, "-S", "-c", source, cwd=PACKAGE.parent)
    assert result.stdout == f"{localray.__file__}\n"


def test_an_interpreter_loads_only_its_own_sitecustomize_at_the_start(other_ray):
    write(other_ray / "sitecustomize.py", "print('customized')")
    assert aliased("import sys; print([m for m in sys.modules if 'localray' in m])") == (
        "customized\ncustomized\n[]\n"  # Once for `localray run` itself.
    )


def test_arguments_and_exit_status_pass_through():
    result = run(*RUN, "sh", "-c", 'echo "$@"; exit 7', "sh", "--help", "--", "-x", status=7)
    assert result.stdout == "--help -- -x\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_command(number):
    command = [*RUN, "sh", "-c", "echo $$; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(PATIENCE) == -number


def test_a_command_that_cannot_run_is_explained(tmp_path):
    write(tmp_path / "job.py")
    assert "Cannot run './absent'" in run(*RUN, "./absent", status=127).stderr
    assert "localray run python ./job.py" in run(*RUN, "./job.py", status=126).stderr
    assert "Missing argument" in run(*RUN, status=2).stderr


def test_a_lost_executable_bit_is_reported(checkout):
    (checkout / "compat/bin/ray").chmod(0o644)
    assert "chmod +x" in run(*RUN, "true", status=1).stderr


def test_both_names_give_the_same_modules():
    output = aliased("""
        import sys
        import localray.exceptions
        import ray.exceptions, ray.util.serialization
        import localray.util.serialization

        assert ray.cloudpickle is sys.modules["localray.cloudpickle"]
        for name in ("ray.exceptions", "ray.util", "ray.util.serialization"):
            assert sys.modules[name] is sys.modules["local" + name]
        print(ray.util.serialization.__spec__.name)
    """)
    assert output == "localray.util.serialization\n"


def test_a_function_outranks_the_module_of_its_name(checkout):
    write(checkout / "kit/__init__.py", "from .tool import tool\n__all__ = ['tool']")
    write(checkout / "kit/tool.py", "print('executed')\ndef tool(): return 'called'")
    output = aliased("""
        import ray.kit.tool
        from ray.kit.tool import tool

        assert ray.kit.tool is tool
        print(tool())
    """)
    assert output == "executed\ncalled\n"


@pytest.mark.parametrize(
    ("statement", "missing"),
    [
        ("import ray.rllib.env", "ray.rllib"),
        ("from ray import rllib", "ray.rllib"),
        ("from ray._common import absent", "ray._common.absent"),
    ],
)
def test_a_module_that_localray_lacks_says_to_use_ray(statement, missing):
    error = run(*RUN, sys.executable, "-c", statement, status=1).stderr.splitlines()[-1]
    assert error.startswith(f"ModuleNotFoundError: {missing} is outside localray")
    assert "LOCALRAY_ENGINE=ray" in error


@pytest.mark.parametrize(
    ("statement", "missing"),
    [
        ("import localray.rllib.algorithms", "ray.rllib"),
        ("from localray.util import spark", "ray.util.spark"),
        ("from localray.tune.search.ax import AxSearch", "ray.tune.search.ax"),
        ("from localray.train import tensorflow", "ray.train.tensorflow"),
    ],
)
def test_it_says_so_without_the_alias_too(statement, missing):
    error = run(sys.executable, "-c", statement, status=1).stderr.splitlines()[-1]
    assert error.startswith(f"ModuleNotFoundError: {missing} is outside localray")
    assert "LOCALRAY_ENGINE=ray" in error


def test_what_the_real_ray_lacks_is_not_said_to_be_outside_localray():
    source = "import localray, ray.absent"
    assert "No module named 'ray.absent'" in run(sys.executable, "-c", source, status=1).stderr


def test_windows_is_sent_to_wsl_but_can_load_the_plugin():
    windows = "import sys; sys.platform = 'win32';"
    assert "WSL" in run(sys.executable, "-c", f"{windows} import localray", status=1).stderr

    source = f"import pytest; {windows} import localray.testing.plugin; print(1); localray.init"
    result = run(sys.executable, "-c", source, status=1)
    assert result.stdout == "1\n" and "WSL" in result.stderr


@pytest.mark.parametrize("package", ["ray", "localray"])
def test_the_names_of_tune_are_where_programs_import_them_from(package):
    aliased(f"""
        from {package} import tune
        from {package}.tune.error import TuneError
        from {package}.tune.execution.placement_groups import PlacementGroupFactory
        from {package}.tune.experiment.trial import Trial
        from {package}.tune.registry import register_trainable
        from {package}.tune.result_grid import ResultGrid

        for thing in (TuneError, PlacementGroupFactory, register_trainable, ResultGrid):
            assert thing is getattr(tune, thing.__name__)
        assert Trial is tune.experiment.Trial
    """)


@pytest.mark.parametrize("package", ["ray", "localray"])
def test_an_attribute_that_localray_lacks_says_to_use_ray(package):
    launcher = RUN if package == "ray" else ()
    statement = f"import {package}; {package}.rllib.env"
    error = run(*launcher, sys.executable, "-c", statement, status=1).stderr.splitlines()[-1]
    assert "no attribute 'rllib'" in error and "on Ray itself" in error


def test_annotations_can_use_ray_types():
    output = aliased("""
        import ray
        from ray.types import ObjectRef
        print(ObjectRef[int] == ray.ObjectRef[int])
    """)
    assert output == "True\n"


def test_a_library_can_ask_what_exists():
    output = aliased("""
        from importlib.util import find_spec
        found = [bool(find_spec(name)) for name in ("ray", "ray.util", "ray.rllib")]
        import ray
        print(found, hasattr(ray, "rllib"))
    """)
    assert output == "[True, True, False] False\n"


def test_every_private_path_resolves_as_an_attribute():
    output = aliased("""
        import functools, sys
        import localray as ray
        from localray.compat.paths import PRIVATE_PATHS

        for path, supplier in PRIVATE_PATHS.items():
            assert functools.reduce(getattr, path.split(".")[1:], ray) is sys.modules[supplier]
        from ray._common.network_utils import build_address
        print(build_address("::1", 6), build_address("h", 1), ray._raylet.JobID is ray.JobID)
    """)
    assert output == "[::1]:6 h:1 True\n"


def test_private_paths_can_lie_below_real_modules(checkout):
    paths = ["ray.util._a.b", "ray.exceptions._a.b", "ray._raylet.a.b"]
    with open(checkout / "compat/paths.py", "a") as table:
        table.write(f"PRIVATE_PATHS |= dict.fromkeys({paths}, 'localray.compat.network_utils')")
    output = aliased(f"""
        import ray
        print({{module.__name__ for module in ({", ".join(paths)})}})
    """)
    assert output == "{'localray.compat.network_utils'}\n"


def test_without_the_alias_there_are_no_private_paths_and_the_version_is_our_own():
    source = "import localray.compat; print(hasattr(localray, '_raylet'), localray.__version__)"
    assert run(sys.executable, "-c", source).stdout == f"False {__version__}\n"


@pytest.mark.parametrize("start", ["install(); init()", "init(); install()"])
def test_install_reaches_workers_and_their_children(tmp_path, start):
    stdout, stderr = run_driver(
        tmp_path,
        f"""
        import os, subprocess, sys
        import localray
        from localray.compat import install

        def init():
            localray.init(num_cpus=1)

        {start}
        variables = dict(os.environ)
        install()
        assert os.environ == variables
        import ray

        def child():
            return subprocess.getoutput(sys.executable + " -c 'import ray; print(ray.__name__)'")

        @ray.remote(max_calls=1)
        def uses_the_global():
            return ray.__version__, ray._common.network_utils.build_address("h", 1), child()

        @ray.remote(max_calls=1)
        def imports():
            import ray.util
            return ray.util.__name__

        print(child(), *ray.get(uses_the_global.remote()), ray.get(imports.remote()))
        """,
    )
    assert (stdout, stderr) == ("localray 2.61.0 h:1 localray localray.util\n", "")


def test_install_refuses_once_the_real_ray_is_imported():
    source = "import ray, localray.compat; localray.compat.install()"
    assert "`ray` has already been imported" in run(sys.executable, "-c", source, status=1).stderr


@pytest.mark.parametrize(
    "lines",
    [("import localray", "from ray import tune"), ("from ray import tune", "import localray")],
)
def test_mixing_with_the_real_ray_warns_once_at_the_second_import(tmp_path, lines):
    _, stderr = run_driver(tmp_path, "\n".join([*lines, "import ray.rllib, localray.util"]))
    assert stderr.count(MIXED) == 1
    assert "driver.py:2: RuntimeWarning" in stderr


def test_asking_whether_ray_is_installed_is_not_mixing():
    source = "import importlib.util, localray; print(bool(importlib.util.find_spec('ray')))"
    result = run(sys.executable, "-c", source)
    assert (result.stdout, result.stderr) == ("True\n", "")
