"""Takes an exception apart, and rebuilds it without calling its constructor.

Pickle calls `cls(*args)`, which fails or garbles the message whenever a constructor's
parameters are not its `args`.
"""

from types import MemberDescriptorType
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


def arguments(error: BaseException) -> tuple[Any, ...]:
    """What the nearest built-in base class must be given. A subclass may have hidden `args`."""
    return tuple(_builtin_base(type(error)).__reduce__(error)[1])


def attributes(error: BaseException) -> dict[str, Any]:
    found = dict(vars(error))
    for name, slot in _slots(type(error)).items():
        try:
            if (
                value := slot.__get__(error)
            ) is not None or slot.__objclass__.__module__ != "builtins":
                found[name] = value
        except AttributeError:
            continue  # Never assigned.
    return found


def rebuild(cls: type[E], args: tuple[Any, ...], state: dict[str, Any]) -> E:
    base = _builtin_base(cls)
    error: E = base.__new__(cls, *args)
    base.__init__(error, *args)
    restore(error, state)
    return error


def restore(error: BaseException, state: dict[str, Any]) -> None:
    slots = _slots(type(error))
    for name, value in state.items():
        if name not in slots:
            vars(error)[name] = value
            continue
        try:
            slots[name].__set__(error, value)
        except AttributeError:
            continue  # Read-only, so `args` has set it.


def pickles_itself(error: BaseException) -> bool:
    """Whether its class has a way of its own, which then knows best."""
    return any(
        "__reduce__" in vars(base) or "__reduce_ex__" in vars(base)
        for base in type(error).__mro__
        if base.__module__ != "builtins"
    )


def _builtin_base(cls: type[BaseException]) -> Any:
    # Follows the memory layout, since only that base's __new__ may make an instance.
    while cls.__module__ != "builtins" and cls.__base__ is not None:
        cls = next(
            base for base in (cls.__base__, *cls.__bases__) if issubclass(base, BaseException)
        )
    return cls


def _slots(cls: type[BaseException]) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        for name, member in vars(base).items()
        # AttributeError.obj is whatever lacked the attribute: it may be huge.
        if isinstance(member, MemberDescriptorType)
        and not name.startswith("__")
        and (base, name) != (AttributeError, "obj")
    }
