"""`localray alias`, each time in a new virtual environment that borrows this one's libraries."""

import os
import site
import sys
import textwrap
import venv
from pathlib import Path

import pytest
import uv

from localray.core.version import __version__
from localray.shipping.runtime_env import site_packages
from tests.compat.test_alias import PACKAGE, run, write
from tests.environments import write_wheel


class Environment:
    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root, self.python = root, root / "bin" / "python"
        self.site = Path(site_packages(str(root)))
        # Links, and not the whole directory, so that a Ray which is installed here stays out.
        borrowed = root.parent / "borrowed"
        borrowed.mkdir()
        for directory in [*site.getsitepackages(), *sys.path]:
            if directory.endswith("-packages") and os.path.isdir(directory):
                for entry in Path(directory).iterdir():
                    link = borrowed / entry.name
                    if entry.name.split("-")[0] not in ("ray", "ray.py") and not link.is_symlink():
                        link.symlink_to(entry)
        (self.site / "borrowed.pth").write_text(f"{PACKAGE.parent}\n{borrowed}\n")

    def alias(self, *arguments, **options):
        return run(self.python, "-m", "localray", "alias", *arguments, **options)

    def output(self, source):
        result = run(self.python, "-c", textwrap.dedent(source))
        assert not result.stderr
        return result.stdout

    def install(self, name, *arguments, **options):
        if name == "uv":
            command = [sys.executable, "-m", "uv", "pip", "install", "--python", self.python]
        else:
            # To look for conflicts, pip would parse the requirements of every borrowed library.
            command = [self.python, "-m", "pip", "install", "--no-warn-conflicts"]
        return run(*command, "--no-index", *arguments, **options)

    def files(self):
        return {path for path in self.root.rglob("*") if path.name != "__pycache__"}


@pytest.fixture
def environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "PYTHON"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    for name in "PIP_NO_INDEX", "PIP_NO_CACHE_DIR", "UV_NO_CONFIG", "UV_OFFLINE", "UV_NO_CACHE":
        monkeypatch.setenv(name, "1")
    monkeypatch.chdir(tmp_path)
    return Environment(tmp_path / "an environment's café")


def test_ray_is_localray_until_the_alias_is_removed(environment):
    before = environment.files()
    assert "localray alias remove" in environment.alias("install").stdout
    source = """
        import importlib.metadata, os
        variables = dict(os.environ)
        from ray.util.queue import Queue
        import localray, ray
        print(ray is localray, ray.__version__, importlib.metadata.version("ray"))
        assert os.environ == variables
    """

    assert environment.output(source) == "True 2.61.0 2.61.0\n"
    command = run(environment.root / "bin" / "ray", "--version")
    assert command.stdout == f"localray, version {__version__}\n"

    assert "has been removed" in run(environment.root / "bin" / "ray", "alias", "remove").stdout
    assert environment.files() == before
    assert "is not installed" in environment.alias("remove").stdout


@pytest.mark.parametrize("start", ["import ray; ray.init", "import localray; localray.init"])
def test_workers_have_the_alias_whenever_the_driver_imports_it(environment, start):
    environment.alias("install")
    source = f"""
        {start}(num_cpus=1)
        import ray

        @ray.remote
        def look():
            return ray.__version__, ray._private.worker.global_worker.connected

        print(*ray.get(look.remote()))
    """

    assert environment.output(source) == "2.61.0 True\n"


def test_a_ray_that_a_runtime_environment_installs_does_not_displace_it(environment, tmp_path):
    environment.alias("install")
    source = f"""
        import ray

        def look():
            import ray as found
            return found.__name__

        env = {{"uv": ["--no-index", {str(write_wheel(tmp_path, "ray", "3.0"))!r}]}}
        ray.init(num_cpus=1, runtime_env=env)
        print(ray.get(ray.remote(look).remote()))
    """
    (environment.root / "bin" / "uv").symlink_to(uv.find_uv_bin())

    assert environment.output(source) == "localray\n"


def test_a_notebook_that_is_running_gains_the_alias(environment):
    source = """
        from subprocess import DEVNULL
        from jupyter_client.manager import start_new_kernel

        manager, kernel = start_new_kernel(stdout=DEVNULL, stderr=DEVNULL)
        for cell in (
            "import ray",
            "import subprocess, sys",
            "subprocess.run([sys.executable, '-m', 'localray', 'alias', 'install'])",
            "import ray; assert ray.get(ray.remote(lambda: 7).remote()) == 7; ray.shutdown()",
        ):
            print(kernel.execute_interactive(cell, output_hook=id)["content"]["status"])
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    """

    result = run(environment.python, "-c", textwrap.dedent(source))

    assert result.stdout.split() == ["error", "ok", "ok", "ok"]


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_installer_takes_ray_and_its_extras_as_satisfied(environment, tmp_path, installer):
    wheel = write_wheel(tmp_path, "needy", requires=["ray[default,observability]>=2.10"])
    environment.install(installer, wheel, status=1)
    environment.alias("install")

    result = environment.install(installer, wheel, "ray[client]")

    assert "extra" not in result.stderr
    assert environment.output("import needy, ray; print(ray.__name__)") == "localray\n"


def test_an_extra_brings_the_libraries_that_localray_needs_for_it(environment):
    environment.alias("install")
    source = "import importlib.metadata as m; print(*m.requires('ray'), sep='\\n')"

    lines = environment.output(source).splitlines()

    assert any(line.startswith("pandas") and line.endswith("'tune'") for line in lines)
    assert any(line.startswith("pyarrow") and line.endswith("'all'") for line in lines)
    assert not any(line.startswith(("localray", "pytest")) for line in lines)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_installer_can_replace_the_alias_with_ray(environment, tmp_path, installer):
    environment.alias("install")

    environment.install(installer, write_wheel(tmp_path, "ray", "3.0"))

    assert not (environment.site / "ray.py").exists()
    assert not (environment.root / "bin" / "ray").exists()
    assert "Ray 3.0 is installed" in environment.alias("install", status=1).stderr
    assert "is not installed" in environment.alias("remove").stdout
    assert environment.output("import ray; print(ray.VALUE)") == "3.0\n"


def test_the_alias_can_have_the_version_that_a_package_pins(environment, tmp_path):
    environment.alias("install")
    environment.alias("install", "--as-version", "2.55.1")

    wheel = write_wheel(tmp_path, "strict", requires=["ray==2.55.1"])
    environment.install("uv", wheel)

    assert [path.name for path in environment.site.glob("ray-*")] == ["ray-2.55.1.dist-info"]
    assert "must be like" in environment.alias("install", "--as-version", "new", status=2).stderr


@pytest.mark.parametrize("other", ["{site}/ray/__init__.py", "{site}/ray.py", "{root}/bin/ray"])
def test_nothing_else_that_is_called_ray_is_hidden_or_overwritten(environment, other):
    write(path := Path(other.format(**vars(environment))), "# Somebody's own.")
    before = environment.files()

    assert str(path) in environment.alias("install", status=1).stderr
    assert (environment.files(), path.read_text()) == (before, "# Somebody's own.")


def test_it_brings_the_serve_command_unless_another_has_that_name(environment):
    environment.alias("install")
    serve = environment.root / "bin" / "serve"
    assert "Usage: serve" in run(serve, "--help").stdout
    environment.alias("remove")
    assert not serve.exists()

    write(serve, "# Somebody's own.")
    environment.alias("install")
    environment.alias("remove")
    assert serve.read_text() == "# Somebody's own."


def test_an_installation_that_fails_halfway_leaves_nothing(environment):
    (environment.site / "ray.py").symlink_to("absent/ray.py")

    assert "No such file" in environment.alias("install", status=1).stderr
    assert not list(environment.site.glob("ray-*"))


def test_the_hand_off_says_how_to_undo_the_alias(environment, monkeypatch):
    environment.alias("install")
    monkeypatch.setenv("LOCALRAY_ENGINE", "ray")

    for name in ("ray", "localray"):
        error = run(environment.python, "-c", f"import {name}", status=1).stderr
        assert "run `localray alias remove`" in error.splitlines()[-1]


def test_run_says_when_the_path_leads_to_another_environment(environment, tmp_path, monkeypatch):
    write(other := tmp_path / "system" / "python", "#!/bin/sh\necho other")
    other.chmod(0o755)

    def outcome(*directories):
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, directories)))
        result = run(environment.python, "-m", "localray", "run", "python", "-c", "print('own')")
        return result.stdout, str(other) in result.stderr

    assert outcome(other.parent) == ("other\n", True)
    assert outcome(environment.python.parent, other.parent) == ("own\n", False)
    assert outcome(tmp_path) == ("own\n", False)
