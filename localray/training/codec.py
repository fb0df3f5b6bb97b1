"""Python values as strict JSON. Only what JSON has no way to say is pickled.

A value that JSON lacks becomes an object with the key "$", which names its type.
"""

from __future__ import annotations

import base64
import io
import math
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import localray
from localray.cloudpickle import Pickler, dumps

_TAG = "$"
_PLAIN = frozenset({type(None), bool, int, str})
_TEXT = frozenset({str})
_PICKLE_PROTOCOL = 4  # Fixed, so that an older Python can read what a newer one wrote.
_REPR_LENGTH = 200


@dataclass(frozen=True, repr=False)
class Unloadable:
    """Stands for a user's object that could not be saved, or cannot be loaded now."""

    text: str
    pickled: str | None  # Kept, so that saving again loses nothing.

    def __repr__(self) -> str:
        return self.text


def encode(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is float:
        return value if math.isfinite(value) else {_TAG: "float", "value": repr(value)}
    if kind is dict and _TAG not in value and _TEXT.issuperset(map(type, value)):
        return {key: item if type(item) in _PLAIN else encode(item) for key, item in value.items()}
    if kind is dict:
        pairs = [list(pair) for pair in value.items()]
        return {_TAG: "dict", "value": encode(pairs)}
    if kind is list:
        return [encode(item) for item in value]
    if kind is tuple or kind is set:
        return {_TAG: kind.__name__, "value": encode(list(value))}
    if (
        kind.__module__ == "numpy"
        and getattr(value, "ndim", 1) == 0
        and value.dtype.kind in "biufU"
    ):
        return encode(value.item() if value.dtype.kind != "f" else float(value))
    if kind is not Unloadable:
        value = Unloadable(_described(value), _pickled(value))
    return {_TAG: "object", "repr": value.text, "pickle": value.pickled}


def decode(data: Any, *, unpickle: bool = True) -> Any:
    """Without `unpickle` no stored code runs, and each of the user's objects is an Unloadable."""
    if type(data) is list:
        return [decode(item, unpickle=unpickle) for item in data]
    if type(data) is not dict:
        return data
    if _TAG not in data:
        return {key: decode(item, unpickle=unpickle) for key, item in data.items()}
    if data[_TAG] != "object":
        return _BUILDERS[data[_TAG]](decode(data["value"], unpickle=unpickle))
    if unpickle and data["pickle"]:
        try:
            return pickle.loads(base64.b64decode(data["pickle"]))
        except Exception:  # Whatever became of the user's classes, the rest stays readable.
            pass
    return Unloadable(data["repr"], data["pickle"])


def find_unloadable(value: Any) -> Unloadable | None:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return next(filter(None, map(find_unloadable, value)), None)
    return value if isinstance(value, Unloadable) else None


_BUILDERS: dict[str, Any] = {"float": float, "dict": dict, "tuple": tuple, "set": set}


def _described(value: Any) -> str:
    try:
        return repr(value)[:_REPR_LENGTH]
    except Exception:
        return object.__repr__(value)


def _pickled(value: Any) -> str | None:
    file = io.BytesIO()
    try:
        _LastingPickler(file, _PICKLE_PROTOCOL).dump(value)
    except Exception:
        return None
    return base64.b64encode(file.getvalue()).decode()


class _LastingPickler(Pickler):
    """Refuses what means nothing to a later run, however deep in a value, such as a Dataset."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, localray.ObjectRef | localray.actor.ActorHandle):
            raise pickle.PicklingError(f"{obj!r} ends with its runtime.")
        if isinstance(obj, type) and obj.__module__ == "__main__":
            return script_class, (obj.__qualname__, dumps(obj, _PICKLE_PROTOCOL))
        return super().reducer_override(obj)


def script_class(name: str, pickled: bytes) -> Any:
    """The running script's class of this name, or else the stored copy. Stored pickles name this.

    A copy would not be the class that the restored trainable compares its config with.
    """
    found: Any = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else pickle.loads(pickled)
