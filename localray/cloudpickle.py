"""cloudpickle, with the serializers of `localray.util.register_serializer`."""

import io
from collections.abc import Callable
from pickle import HIGHEST_PROTOCOL, PickleBuffer, load, loads
from typing import IO, Any

from cloudpickle import register_pickle_by_value, unregister_pickle_by_value

from localray.client.objects.pickling import Pickler

__all__ = [
    "CloudPickler",
    "Pickler",
    "dump",
    "dumps",
    "load",
    "loads",
    "register_pickle_by_value",
    "unregister_pickle_by_value",
]

CloudPickler = Pickler
_BufferCallback = Callable[[PickleBuffer], Any] | None


def dump(
    obj: Any, file: IO[bytes], protocol: int | None = None, buffer_callback: _BufferCallback = None
) -> None:
    Pickler(file, HIGHEST_PROTOCOL if protocol is None else protocol, buffer_callback).dump(obj)


def dumps(obj: Any, protocol: int | None = None, buffer_callback: _BufferCallback = None) -> bytes:
    file = io.BytesIO()
    dump(obj, file, protocol, buffer_callback)
    return file.getvalue()
