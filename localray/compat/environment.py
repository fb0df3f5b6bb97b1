"""The variables that hand the alias down to child processes.

They name two directories that ship in this package, so there is nothing to create or clean up,
and an interpreter pays nothing until it imports `ray`.

    site/   on PYTHONPATH: the module `ray`, and the metadata of a distribution of that name
    bin/    on PATH: the executables `ray` and `serve`
"""

import os
import sys

from localray.core.real_ray import ALIAS_DIRECTORY, is_engine

_BIN = os.path.join(os.path.dirname(ALIAS_DIRECTORY), "bin")
_INTERPRETER = "LOCALRAY_PYTHON"  # What bin/ray runs in.


def check() -> None:
    """Refuse an installation with which children would quietly fall back on the real Ray."""
    if os.pathsep in _BIN:
        raise RuntimeError(
            f"{_BIN} contains {os.pathsep!r}, so it cannot go on PATH. Move localray elsewhere."
        )
    executable = os.path.join(_BIN, "ray")
    if not os.access(executable, os.X_OK):
        raise RuntimeError(
            f"{executable} is not executable. Run `chmod +x` on it, or reinstall localray with pip."
        )


def export() -> None:
    if is_engine():
        return  # Under the hand-off, `ray` is to be Ray.
    _put_first("PYTHONPATH", ALIAS_DIRECTORY, default="")
    _put_first("PATH", _BIN, default=os.defpath)
    os.environ[_INTERPRETER] = sys.executable


def withdraw() -> None:
    """Take the alias off this process's path, and off those of its children."""
    sys.path[:] = [entry for entry in sys.path if entry != ALIAS_DIRECTORY]
    for variable, directory in (("PYTHONPATH", ALIAS_DIRECTORY), ("PATH", _BIN)):
        entries = os.environ.get(variable, "").split(os.pathsep)
        if directory in entries:
            os.environ[variable] = os.pathsep.join(e for e in entries if e != directory)


def is_exported() -> bool:
    return ALIAS_DIRECTORY in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def _put_first(variable: str, directory: str, default: str) -> None:
    value = os.environ.get(variable, default)
    others = [entry for entry in value.split(os.pathsep) if entry != directory] if value else []
    os.environ[variable] = os.pathsep.join([directory, *others])
