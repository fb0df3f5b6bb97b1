"""Runs the tests of public behaviour on localray, then on Ray. Other arguments go to pytest."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import sandbox
from tests.differential.table import MODULES

ROOT = Path(__file__).resolve().parents[2]
HAND_OFF = "differential/check_handoff.py"
ENGINES = ("localray", "ray")


def run(engine, arguments):
    """Nothing leaves this machine: Ray gets its own home and, where permitted, only loopback."""
    names_tests = any(argument.startswith("tests/") for argument in arguments)
    modules = [*MODULES, HAND_OFF] if engine == "ray" else MODULES
    tests = [] if names_tests else [f"tests/{module}" for module in modules]
    command = [sys.executable, "-m", "pytest", *arguments, *tests]
    with tempfile.TemporaryDirectory(prefix="lr", dir="/tmp") as home:
        environment = {**sandbox.environment(Path(home)), "LOCALRAY_ENGINE": engine}
        if engine == "ray":  # On a busy machine, workers that yield to all others time out.
            environment["RAY_worker_niceness"] = "0"
        # Ray's workers find the tests' modules only by way of this.
        paths = [str(ROOT), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        print(f"On {engine}:", flush=True)
        return subprocess.call([*sandbox.network_namespace(), *command], cwd=ROOT, env=environment)


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.differential", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--engine", choices=ENGINES, help="run on this one alone")
    options, arguments = parser.parse_known_args()
    engines = [options.engine] if options.engine else ENGINES
    if "ray" in engines and importlib.util.find_spec("ray") is None:
        parser.error("Ray is not installed. Install the extra localray[ray].")
    # A background job ignores this signal. So would its children, and Ray cancels by it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(max([run(engine, arguments) for engine in engines]))


main()
