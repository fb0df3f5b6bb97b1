"""The options of every command that compares engines."""

import argparse
import math
import shutil
import sys
from collections.abc import Sequence

from benchmarks import sandbox
from benchmarks.engines import ENGINES, Engine


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be positive")
    return number


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Sequence[Engine]]:
    """Add the shared options to `parser`, and return all that were given with their engines."""
    parser.add_argument(
        "--ray-python",
        metavar="PATH",
        help="interpreter of a venv with Ray and no extras, which slow its start "
        "(default: this one, if it has Ray)",
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="default: all installed")
    parser.add_argument("--rounds", type=int, default=3, help="starts of each engine (default: 3)")
    parser.add_argument(
        "--scale",
        type=positive,
        default=1.0,
        help="factor on counts, sizes and durations (default: 1)",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be positive")
    try:
        engines = choose_engines(options.engines, options.ray_python)
    except LookupError as error:
        parser.error(str(error))

    if not sandbox.network_namespace():
        print("No network namespace is permitted: peers use the host's network.", file=sys.stderr)
    return options, engines


def choose_engines(names: list[str] | None, ray_python: str | None) -> list[Engine]:
    """The engines that were asked for, which must be installed, or else all that are."""
    engines = dict(ENGINES)
    if ray_python:
        if not (python := shutil.which(ray_python)):
            raise LookupError(f"--ray-python: {ray_python} is not an executable")
        engines["ray"] = engines["ray"].on(python)

    chosen = []
    for name, engine in engines.items():
        if names and name not in names:
            continue
        if engine.is_installed():
            chosen.append(engine)
        elif names or (name == "ray" and ray_python):
            raise LookupError(f"{engine.python} cannot find {engine.library}: install it there")
        else:
            print(f"Leaving out {engine.label}, which is not installed.", file=sys.stderr)
    return chosen
