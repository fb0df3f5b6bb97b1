"""Runs a Python command in this checkout's own environment, which it sets up first if need be.

python3 dev.py --with data,serve,train examples/pump_faults.py
python3 dev.py examples/find_signals.py
python3 dev.py --with test -m pytest -n auto
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def install(extras):
    """Install localray with these extras, unless that was done for this pyproject.toml."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + extras.encode())
    stamp = VENV / f"installed-{digest.hexdigest()[:16]}"
    if stamp.exists():
        return
    if not (VENV / "bin" / "pip").exists():
        venv.create(VENV, with_pip=True, symlinks=True)
    target = f"{ROOT}[{extras}]" if extras else str(ROOT)
    print(f"Installing {target} into {VENV}", file=sys.stderr)
    if subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "--editable", target]):
        sys.exit("The installation failed. See pip's message above.")
    stamp.touch()


def main(arguments):
    extras = ""
    if arguments[:1] == ["--with"] and len(arguments) > 1:
        extras, arguments = arguments[1], arguments[2:]
    if not arguments:
        sys.exit(__doc__)
    install(extras)
    # Without cached bytecode, each process that localray starts would compile it anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execv(PYTHON, [str(PYTHON), *arguments])


main(sys.argv[1:])
