import importlib
import importlib.util

import pytest

from localray import train


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"could not import {missing and missing[0]!r}")


def on_two_ranks(directory, name="run", **options):
    """A trainer's arguments."""
    return {
        "scaling_config": train.ScalingConfig(num_workers=2),
        "run_config": train.RunConfig(name=name, storage_path=str(directory), verbose=0, **options),
    }


def from_ray(module):
    """In a worker: one of Train's modules, as a program for Ray imports it."""
    importlib.import_module("localray.compat.alias").activate()
    found = importlib.import_module(f"ray.train.{module}")
    assert found.__name__ == f"localray.train.{module}"
    return found
