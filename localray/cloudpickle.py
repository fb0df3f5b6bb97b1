"""cloudpickle, with the serializers of `localray.util.register_serializer`."""

import io
from collections.abc import Callable
from pickle import HIGHEST_PROTOCOL, PickleBuffer, PicklingError, load, loads
from typing import IO, Any, TypeVar

from cloudpickle import (
    list_registry_pickle_by_value,
    register_pickle_by_value,
    unregister_pickle_by_value,
)

from localray.client.objects import culprits
from localray.client.objects.pickling import Pickler

__all__ = [
    "CloudPickler",
    "DEFAULT_PROTOCOL",
    "Pickler",
    "dump",
    "dump_debug",
    "dumps",
    "dumps_debug",
    "list_registry_pickle_by_value",
    "load",
    "loads",
    "register_pickle_by_value",
    "unregister_pickle_by_value",
]

R = TypeVar("R")

CloudPickler = Pickler
DEFAULT_PROTOCOL = HIGHEST_PROTOCOL
_BufferCallback = Callable[[PickleBuffer], Any] | None


def dump(
    obj: Any, file: IO[bytes], protocol: int | None = None, buffer_callback: _BufferCallback = None
) -> None:
    Pickler(file, HIGHEST_PROTOCOL if protocol is None else protocol, buffer_callback).dump(obj)


def dumps(obj: Any, protocol: int | None = None, buffer_callback: _BufferCallback = None) -> bytes:
    file = io.BytesIO()
    dump(obj, file, protocol, buffer_callback)
    return file.getvalue()


def dump_debug(obj: Any, *args: Any, **kwargs: Any) -> None:
    """As `dump`, but an error names the part of the value that cannot be pickled."""
    _explaining(dump, obj, *args, **kwargs)


def dumps_debug(obj: Any, *args: Any, **kwargs: Any) -> bytes:
    """As `dumps`, but an error names the part of the value that cannot be pickled."""
    return _explaining(dumps, obj, *args, **kwargs)


def _explaining(function: Callable[..., R], obj: Any, *args: Any, **kwargs: Any) -> R:
    try:
        return function(obj, *args, **kwargs)
    except (TypeError, PicklingError) as error:
        raise type(error)(str(culprits.explain(error, "the value", {"obj": obj}))) from error
