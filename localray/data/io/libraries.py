"""Imports the libraries that only some readers and writers need."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, user: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{user} needs {module}, which cannot be imported ({error}). "
            f"Install it with: pip install {package}",
            name=module,
        ) from error
