"""The package installs the ways that people install it, and its types reach their editors."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parent.parent
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet")

pytestmark = pytest.mark.timeout(600)  # pip may have to download numpy.


def run(directory, *command):
    """Run a command that cannot find the checkout by way of PYTHONPATH."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def install(directory, requirement):
    """Install into an empty venv, and return its interpreter."""
    venv.create(directory / "venv", symlinks=True)
    python = directory / "venv/bin/python"
    run(directory, *PIP, "--python", python, "install", "--no-compile", requirement)
    return python


def check_example(directory, python):
    location = run(directory, python, "-c", "import localray; print(localray.__file__)")
    assert Path(location).is_relative_to(python.parent.parent)
    output = run(directory, python, shutil.copy(CHECKOUT / "examples/find_signals.py", directory))
    assert "Both runs agree" in output
    assert "Speed-up" in output


USER_CODE = """
    import localray as ray

    @ray.remote
    def length(text: str) -> int:
        return len(text)

    @ray.remote(num_cpus=2)
    def label() -> str:
        return ""

    class Counter:
        pass
"""
TYPES = {
    "length.remote('')": "ObjectRef[int]",
    "ray.get(length.remote(''))": "int",
    "ray.get(label.options(num_cpus=1).remote())": "str",
    "ray.get([label.remote(), label.remote()])": "list[str]",
    "ray.get(ray.put(1.5))": "float",
    "ray.wait([label.remote()])[0]": "list[ObjectRef[str]]",
    "ray.remote(Counter).remote()": "ActorHandle[Counter]",  # mypy ignores class decorators.
    "ray.init()['address']": "str",
}


def check_types(directory, python):
    """mypy looks into an installed package only if that has a py.typed."""
    reveals = "".join(f"reveal_type({expression})\n" for expression in TYPES)
    (directory / "user.py").write_text(textwrap.dedent(USER_CODE) + reveals)
    mypy = (sys.executable, "-m", "mypy", "--strict", "--python-executable", python)

    revealed = re.findall(r'Revealed type is "(.*)"', run(directory, *mypy, "user.py"))

    assert [re.sub(r"\w+\.", "", name) for name in revealed] == list(TYPES.values())


def test_a_wheel_installs_runs_the_example_and_is_typed(tmp_path):
    run(tmp_path, *PIP, "wheel", "--no-deps", CHECKOUT)
    (wheel,) = tmp_path.glob("localray-*-py3-none-any.whl")

    python = install(tmp_path, wheel)

    check_example(tmp_path, python)
    check_types(tmp_path, python)


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url_installs_and_runs_the_example(tmp_path):
    head = run(CHECKOUT, "git", "rev-parse", "HEAD").strip()

    check_example(tmp_path, install(tmp_path, f"git+{CHECKOUT.as_uri()}@{head}"))
