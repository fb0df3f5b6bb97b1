"""Custom serializers, and finding out why a value cannot be serialized."""

from __future__ import annotations

from collections.abc import Callable
from typing import IO, Any

from localray.client.objects import culprits, pickling

__all__ = [
    "FailureTuple",
    "deregister_serializer",
    "inspect_serializability",
    "register_serializer",
]


def register_serializer(
    cls: type, *, serializer: Callable[[Any], Any], deserializer: Callable[[Any], Any]
) -> None:
    """Send instances of exactly `cls` as `serializer(instance)`, from this process.

    The deserializer travels with each value, so readers need not register anything.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_serializer() takes a class, but got {cls!r}.")
    if cls in pickling.PLAIN or cls in (bytearray, dict, frozenset, list, set, tuple):
        raise ValueError(f"pickle handles {cls.__name__} itself. Wrap the value in a class.")
    if not (callable(serializer) and callable(deserializer)):
        raise TypeError("serializer and deserializer must be functions of one argument.")
    pickling.serializers[cls] = (serializer, deserializer)


def deregister_serializer(cls: type) -> None:
    """Undo `register_serializer` for this class, in this process."""
    pickling.serializers.pop(cls, None)


class FailureTuple:
    """`obj` cannot be serialized. `parent` holds it, and `path` leads to it from the top."""

    def __init__(self, obj: Any, path: tuple[str, ...], parent: Any) -> None:
        self.obj = obj
        self.path = path
        self.parent = parent

    def __repr__(self) -> str:
        return f"FailureTuple({'.'.join(self.path)} [obj={self.obj!r}, parent={self.parent!r}])"


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: IO[str] | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Print and return whether a value can be serialized, and which parts of it cannot."""
    name = name or getattr(base_obj, "__name__", type(base_obj).__name__)
    found = list(culprits.find(base_obj, name, depth))
    print(f"{name} {'cannot' if found else 'can'} be serialized.", file=print_file)
    for culprit in found:
        print(f"  {culprit.path} is {culprit.obj!r}", file=print_file)
    return not found, {FailureTuple(c.obj, c.names, c.parent) for c in found}
