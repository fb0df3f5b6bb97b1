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


def require(module: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{package} is needed for {purpose}, but cannot be imported ({error}). "
            f"Install it with: pip install {package} (it is part of the extra localray[tune])",
            name=package,
        ) from error
