"""`pip`, `uv` and `py_executable`, with wheels that are made here."""

import importlib
import os
import shutil
import sys
import venv
from pathlib import Path

import psutil
import pytest

import localray as ray
from localray.exceptions import RuntimeEnvSetupError
from localray.runtime_env import RuntimeEnv
from localray.shipping.runtime_env import site_packages
from localray.util.state import list_workers
from tests.cluster.support import Resident, get
from tests.environments import call, version, write, write_wheel
from tests.support import wait_for_exit


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """The installers read none of this machine's settings, and reach no index."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    for name in "PIP_NO_INDEX", "PIP_NO_CACHE_DIR", "UV_NO_CONFIG", "UV_OFFLINE", "UV_NO_CACHE":
        monkeypatch.setenv(name, "1")


@pytest.fixture
def wheels(tmp_path):
    directory = tmp_path / "wheels"
    write_wheel(directory, "leaf", "1.0")
    write_wheel(directory, "leaf", "2.0")
    write_wheel(directory, "trunk", requires=["leaf<2"])
    return directory


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_node_installs_once_for_all_who_ask(runtime, wheels, installer):
    env = {installer: ["--no-index", f"--find-links {wheels}", "trunk"]}

    def look():
        Path(sys.prefix, f"visit-{os.getpid()}").touch()  # A second installation would remove it.
        assert shutil.which("python") == sys.executable
        return (
            sys.prefix,
            version("trunk"),
            version("leaf"),
            importlib.import_module("psutil").__name__,
        )

    variants = [{**env, "env_vars": {"NUMBER": number}} for number in "12"]
    refs = [call.options(runtime_env=variant).remote(look) for variant in variants]
    ((prefix, *found),) = set(get(refs))
    shutil.rmtree(wheels)
    nested = Resident.options(runtime_env=env).remote().run.remote(lambda: get(call.remote(look)))

    assert found == ["1.0", "1.0", "psutil"]
    assert get(nested) == (prefix, *found)
    assert len(list(Path(prefix).glob("visit-*"))) == 3
    with pytest.raises(ModuleNotFoundError):
        get(call.remote(version, "leaf"))


def test_requirements_may_be_shipped_and_a_task_may_replace_them(wheels, tmp_path):
    write_wheel(wheels, "tqdm", "99.0")  # The node has another.
    write(wheels, {"shipped.txt": "leaf==1.0\ntqdm==99.0"})
    here = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"
    write(tmp_path, {"local.txt": f"\ufeff# A comment\r\n\r\n-r {here}/shipped.txt\r\n"})
    options = ["--no-index", "--find-links", here]
    pip = {"packages": tmp_path / "local.txt", "pip_install_options": options}
    ray.init("local", num_cpus=2, runtime_env=RuntimeEnv(working_dir=wheels, pip=pip))
    shutil.rmtree(wheels)
    uv = {"packages": ["leaf"], "uv_pip_install_options": options, "uv_check": True}
    newer = call.options(runtime_env={"uv": uv, "py_executable": sys.executable})

    assert get([call.remote(version, name) for name in ("leaf", "tqdm")]) == ["1.0", "99.0"]
    assert get(newer.remote(version, "leaf")) == "2.0"


@pytest.mark.parametrize(
    ("installer", "words"), [("pip", "No matching distribution"), ("uv", "No solution found")]
)
def test_a_failed_installation_gives_the_installers_output(runtime, tmp_path, installer, words):
    task = call.options(runtime_env={installer: ["--no-index", f"-f {tmp_path}", "latecomer"]})

    with pytest.raises(RuntimeEnvSetupError, match=rf"(?s){words}.*latecomer.*exit code 1"):
        get(task.remote(version, "latecomer"))

    assert get(call.remote(abs, -1)) == 1
    assert len(list_workers(filters=[("is_alive", "=", False)])) == 3
    write_wheel(tmp_path, "latecomer")
    assert get(task.remote(version, "latecomer")) == "1.0"


def test_a_check_finds_missing_dependencies(runtime, wheels):
    options = ["--no-index", "--no-deps", f"--find-links={wheels}"]
    uv = {"packages": ["trunk"], "uv_pip_install_options": options, "uv_check": True}

    with pytest.raises(RuntimeEnvSetupError, match=r"(?s)trunk.*requires.*leaf"):
        get(Resident.options(runtime_env={"uv": uv}).remote().where.remote())


def test_an_installer_that_overruns_its_timeout_is_ended(runtime, tmp_path):
    os.mkfifo(tmp_path / "never")
    env = {"uv": [f"-r {tmp_path}/never"], "config": {"setup_timeout_seconds": 1}}

    with pytest.raises(RuntimeEnvSetupError, match="1 second"):
        get(call.options(runtime_env=env).remote(abs, -1))

    for process in psutil.process_iter(["cwd"]):
        if (process.info["cwd"] or "").startswith(os.environ["RAY_TMPDIR"]):
            wait_for_exit(process.pid)


def test_another_interpreter_has_its_own_libraries_and_borrows_the_rest(tmp_path):
    venv.create(other := tmp_path / "other", symlinks=True)
    libraries = {"tqdm.py": "VALUE = 'its own'", "localray/__init__.py": "1 / 0"}
    write(Path(site_packages(str(other))), libraries)
    ray.init("local", num_cpus=1, runtime_env={"py_executable": f"{other}/bin/python -O"})

    def look():
        return sys.prefix, sys.flags.optimize, version("tqdm")

    assert get(call.remote(lambda: get(call.remote(look)))) == (str(other), 1, "its own")


def test_a_launcher_may_run_the_worker_as_its_child(tmp_path):
    project = write(tmp_path / "project", {"shipped.py": "VALUE = 1"})
    launcher = f"{sys.executable} -m uv run --no-project --python {sys.executable}"
    ray.init("local", num_cpus=1, runtime_env={"working_dir": project, "py_executable": launcher})
    actor = Resident.remote()

    assert get(actor.run.remote(version, "shipped")) == 1
    pid = get(actor.run.remote(lambda: os.getpid()))
    ray.kill(actor)
    wait_for_exit(pid)


def test_an_interpreter_that_cannot_serve_fails_the_task(runtime, tmp_path):
    old = "import sys; sys.version_info = (3, 4); exec(open(sys.argv[1]).read())"
    commands = {
        f"{tmp_path}/python": "No such file",
        f'{sys.executable} -c "{old}"': "that version",
    }
    refs = [call.options(runtime_env={"py_executable": it}).remote(abs, -1) for it in commands]

    for ref, words in zip(refs, commands.values(), strict=True):
        with pytest.raises(RuntimeEnvSetupError, match=words):
            get(ref)
