"""Imports the libraries that only some features need."""

import importlib
from typing import Any


def require(module: str, purpose: str, package: str | None = None, *, extra: str = "") -> Any:
    """Import a module, or say how to install it.

    `package` is its name for pip, if that differs. `extra` is the extra of localray that has it.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        note = f" (it is part of the extra localray[{extra}])" if extra else ""
        raise ImportError(
            f"{package or name} is needed for {purpose}, but cannot be imported ({error}). "
            f"Install it with: pip install {package or name}{note}",
            name=name,
        ) from error
