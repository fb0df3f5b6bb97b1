"""Tune's exceptions. Stored pickles name the two that it shares with Train by this module too."""

from __future__ import annotations

from localray.exceptions import RayError
from localray.filesystems.files import is_disk_full
from localray.training.errors import ArgumentError as ArgumentError
from localray.training.errors import TuneError as TuneError

# Each of these has the class that Ray raises for a mistake, and the one that localray has raised.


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
