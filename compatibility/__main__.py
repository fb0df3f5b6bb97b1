"""Runs published libraries on localray, in an environment without Ray, and records the outcome."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

HERE = Path(__file__).parent
RECORD = HERE / "tried.json"

# Each program, and the distribution that it tries.
LIBRARIES = {
    "hamilton": "apache-hamilton",
    "modin": "modin",
    "prefect": "prefect-ray",
    "pymoo": "pymoo",
}
# One that requires Ray is installed without its requirements, and the others of those by name.
REQUIRING_RAY = {"prefect-ray": ["prefect"]}

SETTINGS = {
    "RAY_ADDRESS": "local",
    # Nothing reports its use.
    "DO_NOT_TRACK": "1",
    "HAMILTON_TELEMETRY_ENABLED": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300",
}
TIMEOUT = 900


def install(directory):
    venv.create(directory, with_pip=True, symlinks=True)
    pip = [directory / "bin" / "python", "-m", "pip", "install", "--quiet"]
    wanted = [name for own in LIBRARIES.values() for name in REQUIRING_RAY.get(own, [own])]
    subprocess.run([*pip, "--editable", f"{HERE.parent}[data]", *wanted], check=True)
    subprocess.run([*pip, "--no-deps", *REQUIRING_RAY], check=True)


def installed_versions(python):
    source = "import importlib.metadata as m\nfor d in m.distributions(): print(d.name, d.version)"
    lines = subprocess.check_output([python, "-I", "-c", source], text=True).splitlines()
    return dict(line.lower().replace("_", "-").split() for line in lines)


def passes(python, library):
    command = [python, "-m", "localray", "run", python, HERE / "programs" / f"with_{library}.py"]
    # A home of its own keeps the user's settings, such as a Prefect account, out of it.
    with tempfile.TemporaryDirectory() as home:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PREFECT", "MODIN"))}
        env = {**inherited, **SETTINGS, "HOME": home}
        try:
            return subprocess.call(command, cwd=home, env=env, timeout=TIMEOUT) == 0
        except subprocess.TimeoutExpired:
            return False


def main():
    parser = argparse.ArgumentParser(prog="python3 -m compatibility", description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"default: {' '.join(LIBRARIES)}")
    parser.add_argument(
        "--venv",
        type=Path,
        default=HERE / ".venv",
        help="made if it does not exist; remove it to try the newest versions",
    )
    options = parser.parse_args()
    if unknown := set(options.libraries) - set(LIBRARIES):
        parser.error(f"There is no program for {min(unknown)}. Choose from {', '.join(LIBRARIES)}.")
    if not options.venv.exists():
        install(options.venv)
    python = options.venv.absolute() / "bin" / "python"
    versions = installed_versions(python)
    if "ray" in versions or not {"localray", *LIBRARIES.values()} <= set(versions):
        sys.exit(f"{options.venv} must have the libraries and not Ray. Remove it and try again.")

    record, failed = json.loads(RECORD.read_text()), False
    for library in options.libraries or LIBRARIES:
        name, passed = LIBRARIES[library], passes(python, library)
        print(f"{name} {versions[name]}: {'passed' if passed else 'FAILED'}", flush=True)
        record[library] = {"distribution": name, "version": versions[name], "passed": passed}
        RECORD.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")
        failed |= not passed
    sys.exit(failed)


main()
