"""Tune's exception, and the way to its optional dependencies."""

from __future__ import annotations

import errno
import importlib
import os
from typing import Any


class TuneError(Exception):
    """An experiment cannot start or go on, or some of its trials failed."""


def is_disk_full(error: BaseException) -> bool:
    """By the text, because `shutil` and others wrap the error and lose its number."""
    codes = errno.ENOSPC, errno.EDQUOT
    return isinstance(error, OSError) and any(os.strerror(code) in str(error) for code in codes)


def require(module: str, purpose: str, package: str | None = None) -> Any:
    """Import an optional dependency, or say how to install it.

    `package` is the name under which to install one that is no part of the extra `tune`.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        remedy = package or f"{name} (it is part of the extra localray[tune])"
        raise ImportError(
            f"{package or name} is needed for {purpose}, but cannot be imported ({error}). "
            f"Install it with: pip install {remedy}",
            name=name,
        ) from error
