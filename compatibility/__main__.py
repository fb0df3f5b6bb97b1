"""Runs jobs of published libraries, on Ray and then on localray, and records the outcomes."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from compatibility.libraries import ENVIRONMENTS, LIBRARIES
from localray.compat.alias import RAY_VERSION

HERE = Path(__file__).parent
RECORD = HERE / "tried.json"
RAY = f"ray[default]=={RAY_VERSION}"
ENGINES = ("ray", "localray")

SETTINGS = {
    "RAY_ADDRESS": "local",
    # Nothing reports its use, looks for updates or asks which cloud this is.
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "HAMILTON_TELEMETRY_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300",
    "RAY_USAGE_STATS_ENABLED": "0",
}
TIMEOUT = 900


class Environment:
    """A virtual environment that changes its engine as a user's would."""

    def __init__(self, root, name):
        self.python = root.absolute() / name / "bin" / "python"
        if not self.python.exists():
            self._uv("venv", "--python", sys.executable, root / name)
            self._pip("install", "--editable", HERE.parent)
        members = {one.distribution for one in LIBRARIES.values() if one.environment == name}
        self._requirements = [*sorted(members), *ENVIRONMENTS[name]]

    def use(self, engine):
        if engine == "ray":
            self._alias("remove")
            self._pip("install", RAY, *self._requirements)
        else:
            self._pip("uninstall", "ray")
            self._alias("install")
            self._pip("install", RAY, *self._requirements)  # The alias satisfies what asks for Ray.

    def version(self, distribution):
        source = f"import importlib.metadata as m; print(m.version({distribution!r}))"
        return subprocess.check_output([self.python, "-I", "-c", source], text=True).strip()

    def passes(self, name, wrapper):
        command = [*wrapper, self.python, HERE / "programs" / f"with_{name}.py"]
        # A home of its own keeps the user's settings, such as a Prefect account, out of it.
        with tempfile.TemporaryDirectory() as home:
            env = {k: v for k, v in os.environ.items() if not k.startswith(("PREFECT", "MODIN"))}
            env |= {**SETTINGS, "HOME": home}
            try:
                return subprocess.call(command, cwd=home, env=env, timeout=TIMEOUT) == 0
            except subprocess.TimeoutExpired:
                return False

    def _alias(self, verb):
        subprocess.run([self.python, "-m", "localray", "alias", verb], check=True)

    def _pip(self, verb, *arguments):
        self._uv("pip", verb, "--python", self.python, *arguments)

    def _uv(self, *arguments):
        subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def record(name, version, engine, passed):
    """An outcome with another version of the library is forgotten."""
    tried = json.loads(RECORD.read_text())
    earlier = tried[name] if tried.get(name, {}).get("version") == version else {}
    tried[name] = {**earlier, "version": version, engine: passed}
    RECORD.write_text(json.dumps(tried, indent=2, sort_keys=True) + "\n")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m compatibility", description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"default: {' '.join(LIBRARIES)}")
    parser.add_argument("--engine", choices=ENGINES, help="default: both")
    parser.add_argument(
        "--environments",
        type=Path,
        default=HERE / ".venv",
        help="the directory that keeps them; remove it to try the newest versions",
    )
    parser.add_argument(
        "--through",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="what runs each program, such as a sandbox without a network",
    )
    options = parser.parse_args()
    if unknown := set(options.libraries) - set(LIBRARIES):
        parser.error(f"There is no program for {min(unknown)}. Choose from {', '.join(LIBRARIES)}.")
    return options


def main():
    options, failed = parse_arguments(), False
    chosen = {name: LIBRARIES[name] for name in options.libraries or LIBRARIES}
    for group in dict.fromkeys(library.environment for library in chosen.values()):
        environment = Environment(options.environments, group)
        for engine in [options.engine] if options.engine else ENGINES:
            environment.use(engine)
            for name, library in chosen.items():
                if library.environment == group:
                    passed = environment.passes(name, options.through)
                    print(f"{name} on {engine}: {'passed' if passed else 'FAILED'}", flush=True)
                    record(name, environment.version(library.distribution), engine, passed)
                    failed |= not passed
    sys.exit(failed)


main()
