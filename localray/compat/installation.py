"""Installs the alias in this Python environment, as a distribution that is called `ray`.

It is recorded as any other is, so pip and uv count it, and can uninstall or replace it.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import os
import shlex
import sys
import sysconfig
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from localray.core.real_ray import ALIAS_DIRECTORY

_INSTALLER = "localray"

# Each of Ray's extras, and those of localray whose libraries it brings.
_EXTRAS = {
    **dict.fromkeys(["adag", "cgraph", "client", "cpp", "default", "observability"], ()),
    **dict.fromkeys(["llm", "rllib"], ()),
    **dict.fromkeys(["serve", "serve-async-inference", "serve-grpc"], ("serve",)),
    **dict.fromkeys(["air", "all", "all-cpp"], ("data", "serve", "train", "tune")),
    "data": ("data",),
    "train": ("train", "tune"),
    "tune": ("tune",),
}

_MODULE = '''\
"""localray, standing in for Ray. To undo that, run `localray alias remove`."""

import importlib


def __getattr__(name):
    """Serves a thread whose `import ray` caught this module before it was replaced."""
    if name in ("__path__", "__version__") or not name.startswith("__"):
        return getattr(importlib.import_module("localray"), name)
    raise AttributeError(name)


importlib.import_module("localray.compat.alias").stand_in()
'''

# A first line that named the interpreter could hold neither a space nor a long path.
_SCRIPT = """\
#!/bin/sh
'''exec' {python} "$0" "$@"
'''
import ray
from localray.cli.{function} import {function}

{function}(prog_name="{name}")
"""


def install(version: str) -> Path:
    """Return the directory that has it. Installing again replaces the earlier one."""
    site, script = Path(sysconfig.get_path("purelib")), Path(sysconfig.get_path("scripts"), "ray")
    info = site / f"ray-{version}.dist-info"
    files = {
        info / "INSTALLER": f"{_INSTALLER}\n",
        info / "METADATA": _metadata(version),
        info / "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        site / "ray.py": _MODULE,
        script: _script("ray", "main"),
    }
    _refuse_to_hide_another(script)
    remove()
    if not os.path.lexists(serve := script.with_name("serve")):  # Others use that name too.
        files[serve] = _script("serve", "serve")
    info.mkdir()
    # The record comes first, so that `remove` can undo an installation that stopped halfway.
    files = {info / "RECORD": _record(files, site, info), **files}
    try:
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
            if path in (script, serve):
                path.chmod(0o755)
    except OSError:
        remove()
        raise
    return site


def remove() -> bool:
    """Return whether there was an alias to remove. Ray itself is never touched."""
    paths = _installed_files()
    for path in paths:
        path.unlink(missing_ok=True)
        if path.name == "ray.py":
            for compiled in path.parent.glob("__pycache__/ray.*.pyc"):
                compiled.unlink()
    for info in {path.parent for path in paths if path.name == "RECORD"}:
        info.rmdir()
    return bool(paths)


def is_installed() -> bool:
    """Whether the `ray` that this interpreter would import is an installed alias."""
    return any(map(_is_alias, _distributions(_import_path())[:1]))


def _script(name: str, function: str) -> str:
    return _SCRIPT.format(python=shlex.quote(sys.executable), name=name, function=function)


def _import_path() -> list[str]:
    return [entry for entry in sys.path if entry != ALIAS_DIRECTORY]


def _distributions(path: list[str]) -> list[metadata.Distribution]:
    return list(metadata.distributions(name="ray", path=path))


def _is_alias(distribution: metadata.Distribution) -> bool:
    return distribution.read_text("INSTALLER") == f"{_INSTALLER}\n"


def _installed_files() -> list[Path]:
    own = filter(_is_alias, _distributions([sysconfig.get_path("purelib")]))
    return [Path(os.path.normpath(file.locate())) for one in own for file in one.files or ()]


def _refuse_to_hide_another(script: Path) -> None:
    for other in _distributions(_import_path()):
        if not _is_alias(other):
            raise ValueError(
                f"Ray {other.version} is installed in {other.locate_file('')}, and only one can be "
                "`ray`. Uninstall it first (`pip uninstall ray`), or keep it and start programs "
                "with `localray run`."
            )
    # Forks of Ray have other names as distributions. What an uninstaller left has no origin.
    module = PathFinder.find_spec("ray", _import_path())
    if module and module.origin and not is_installed():
        raise ValueError(
            f"`import ray` already gives {module.origin}. Uninstall or rename that, and try again."
        )
    if os.path.lexists(script) and script not in _installed_files():
        raise ValueError(f"{script} is another program. Remove it, and try again.")


def _metadata(version: str) -> str:
    try:
        requirements = metadata.requires("localray") or []
    except metadata.PackageNotFoundError:
        raise ValueError(
            f"localray is not installed in {sys.prefix}, so `import ray` would not find it from "
            "other directories. Install it there first."
        ) from None
    lines = [
        "Metadata-Version: 2.1",
        "Name: ray",
        f"Version: {version}",
        "Summary: localray, standing in for Ray",
    ]
    # It does not require localray by name, which would send an installer to look for it on PyPI.
    for extra, sources in _EXTRAS.items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [
            f"Requires-Dist: {line.replace(f'extra == {source!r}', f'extra == {extra!r}')}"
            for source in sources
            for line in requirements
            if f"extra == {source!r}" in line
        ]
    return "".join(f"{line}\n" for line in lines)


def _record(files: dict[Path, str], site: Path, info: Path) -> str:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for path, content in files.items():
        data = content.encode()
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        rows.writerow([os.path.relpath(path, site), f"sha256={digest}", len(data)])
    rows.writerow([f"{info.name}/RECORD", "", ""])
    return text.getvalue()
