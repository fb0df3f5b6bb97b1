"""Tune's exceptions."""

from __future__ import annotations

import errno
import os

from localray.exceptions import RayError


class TuneError(Exception):
    """An experiment cannot start or go on, or some of its trials failed."""


# Each of these has the class that Ray raises for a mistake, and the one that localray has raised.


class ArgumentError(TypeError, ValueError):
    """An argument is of the wrong kind."""


class SpecificationError(TuneError, ArgumentError):
    """A trainable or an experiment is not given in a form that can be run."""


class RemovedArgumentError(TypeError, DeprecationWarning):
    """An argument that Ray has only in order to refuse it."""


class NoExperimentError(TuneError, FileNotFoundError, ValueError):
    """A directory holds no experiment."""


def as_tune_error(error: Exception) -> Exception:
    """A copy of a plug-in's error that is a TuneError too.

    The runtime's and the disk's errors stay as they are, as do those that cannot be copied.
    """
    if isinstance(error, TuneError | RayError) or is_disk_full(error):
        return error
    kind = type(error)
    members = {
        "__module__": __name__,
        "__str__": lambda _: str(error),
        "__reduce__": lambda _: (as_tune_error, (error,)),
    }
    try:
        both = type(f"TuneError({kind.__name__})", (kind, TuneError), members)
        copy: Exception = both(*error.__reduce__()[1])
    except Exception:
        return error
    copy.args = error.args
    vars(copy).update(vars(error))
    return copy


def is_disk_full(error: BaseException) -> bool:
    """By the text, because `shutil` and others wrap the error and lose its number."""
    codes = errno.ENOSPC, errno.EDQUOT
    return isinstance(error, OSError) and any(os.strerror(code) in str(error) for code in codes)
