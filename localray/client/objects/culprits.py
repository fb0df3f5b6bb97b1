"""Finds the part of a value that cannot be pickled."""

from collections.abc import Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import NamedTuple

from localray.client.objects.pickling import can_pickle
from localray.core import shortages

_DEEPEST = 12


class Culprit(NamedTuple):
    obj: object
    names: tuple[str, ...]
    path: str  # The same, as one would write it.
    parent: object


def find(value: object, name: str, depth: int = _DEEPEST) -> Iterator[Culprit]:
    """The innermost parts, at most `depth` levels down, that fail by themselves."""
    if not can_pickle(value):
        yield from _descend(Culprit(value, (), name, None), depth, {id(value): value})


def explain(error: Exception, what: str, parts: dict[str, object]) -> Exception:
    """The error to raise when `what`, made of these named parts, could not be pickled."""
    if isinstance(error.__cause__ or error, RecursionError):  # cloudpickle wraps it.
        return TypeError(
            f"Could not serialize {what}: RecursionError: it is nested too deeply. Flatten it, or "
            "put() its parts and nest their refs."
        )
    if isinstance(error, OSError) and error.errno in shortages.NO_DESCRIPTORS:
        return OSError(error.errno, f"Could not serialize {what}. {shortages.cause(error)}.")
    culprit = next((found for name, part in parts.items() for found in find(part, name)), None)
    where = ""
    if culprit:
        kind = type(culprit.obj)
        where = f" The cause is `{culprit.path}`, a {kind.__module__}.{kind.__qualname__}."
    return TypeError(
        f"Could not serialize {what}: {type(error).__name__}: {error}.{where} Create that object "
        "inside the task or actor, leave it out with __getstate__, or see "
        "localray.util.register_serializer."
    )


def _descend(suspect: Culprit, depth: int, seen: dict[int, object]) -> Iterator[Culprit]:
    innermost = True
    for name, step, part in _parts(suspect.obj) if depth else ():
        if id(part) not in seen and not can_pickle(part):
            seen[id(part)] = part
            innermost = False
            inner = Culprit(part, (*suspect.names, name), suspect.path + step, suspect.obj)
            yield from _descend(inner, depth - 1, seen)
    if innermost:
        yield suspect


def _parts(value: object) -> Iterator[tuple[str, str, object]]:
    """Each part's name, how to write the step to it, and the part."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield repr(key), f"[{key!r}]", item
    elif isinstance(value, list | tuple | set | frozenset):
        for index, item in enumerate(value):
            yield str(index), f"[{index}]", item
    elif isinstance(value, FunctionType):
        for name, item in _captured(value):
            yield name, f" -> {name}", item
    elif isinstance(value, MethodType):
        yield "__self__", ".__self__", value.__self__
        yield "__func__", ".__func__", value.__func__
    elif not isinstance(value, ModuleType):
        attributes = dict(getattr(value, "__dict__", {}))
        for cls in type(value).__mro__:
            for name in vars(cls) if "__slots__" in vars(cls) else ():
                if isinstance(vars(cls)[name], MemberDescriptorType) and hasattr(value, name):
                    attributes[name] = getattr(value, name)
        for name, item in attributes.items():
            if name not in ("__dict__", "__weakref__", "_abc_impl"):
                yield name, f".{name}", item
        if not isinstance(value, type):
            yield "__class__", ".__class__", type(value)


def _captured(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in code.co_names:
            if name in function.__globals__:
                yield name, function.__globals__[name]
    yield "__defaults__", function.__defaults__
    yield "__kwdefaults__", function.__kwdefaults__
