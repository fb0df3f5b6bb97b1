"""Tune's exception, and the way to its optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any


class TuneError(Exception):
    """An experiment cannot start or go on, or some of its trials failed."""


def require(module: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{package} is needed for {purpose}, but cannot be imported ({error}). "
            "Install it with: pip install 'localray[tune]'",
            name=package,
        ) from error
