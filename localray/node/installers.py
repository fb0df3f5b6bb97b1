"""Makes the virtual environment of a `pip` or `uv` field, on top of the node's own packages."""

import importlib.util
import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from localray.shipping import env_fields, requirements, runtime_env


def install(
    installer: str, wanted: Mapping[str, Any], variables: Mapping[str, str], root: Path
) -> None:
    """Call this in a process of its own, because it changes the environment and the directory."""
    os.environ.update(variables, PIP_DISABLE_PIP_VERSION_CHECK="1")
    os.chdir(root)
    _create(root)
    python = str(root / "bin" / "python")
    version = wanted.get(f"{installer}_version", "")
    if version[:1].isdigit():
        version = f"=={version}"
    if installer == "pip":
        tool, target = _pip(python), []
        if version:
            _run(*tool, "install", f"pip{version}")
    else:
        tool, target = [_uv(python, version), "pip"], ["--python", python]

    file, directory = _requirements_file(wanted, root)
    options = map(os.path.expandvars, wanted.get(env_fields.INSTALL_OPTIONS[installer], ()))
    _run(*tool, "install", *target, "-r", file, *options, directory=directory)
    if wanted[f"{installer}_check"]:
        _run(*tool, "check", *target)


def _requirements_file(wanted: Mapping[str, Any], root: Path) -> tuple[str, str | None]:
    """The file, and the directory to install from if that is not `root`."""
    if snapshot := wanted.get(env_fields.SNAPSHOT):
        file = requirements.locate(snapshot, wanted["packages"], root / "requirements")
        return file, snapshot["directory"] if os.access(snapshot["directory"], os.X_OK) else None
    (root / "requirements.txt").write_bytes(requirements.as_file(wanted["packages"]))
    return "requirements.txt", None


def _create(root: Path) -> None:
    venv.create(root, symlinks=True)
    ours = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    # `system_site_packages` would not do: it skips the virtual environment that the node runs in.
    lines = [f"import site; site.addsitedir({directory!a})\n" for directory in ours]
    Path(runtime_env.site_packages(str(root)), "node.pth").write_text("".join(lines))


def _pip(python: str) -> list[str]:
    if not importlib.util.find_spec("pip"):
        _run(python, "-m", "ensurepip")
    return [python, "-m", "pip"]


def _uv(python: str, version: str) -> str:
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not version and (found := shutil.which("uv", path=path)):
        return found
    _run(*_pip(python), "install", "--ignore-installed", f"uv{version}")
    return os.path.join(os.path.dirname(python), "uv")


def _run(*command: str, directory: str | None = None) -> None:
    """Run a command silently. If it fails, the end of its output becomes the task's error."""
    done = subprocess.run(
        command,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if done.returncode:
        lines = done.stdout.decode(errors="replace").splitlines()
        print(*filter(str.strip, lines), sep="\n", file=sys.stderr)
        words = [os.path.basename(command[0]), *map(env_fields.without_secrets, command[1:])]
        raise ValueError(f"`{shlex.join(words)}` failed with exit code {done.returncode}.")
