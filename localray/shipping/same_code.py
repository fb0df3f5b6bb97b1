"""How code travels in `local_mode`: it stays where it is.

A copy of a function would have copies of its globals, which a later `mock.patch` cannot reach. And
a copy of a class, once loaded in the process of its original, overwrites that one's methods.
"""

from contextlib import suppress
from functools import WRAPPER_ASSIGNMENTS
from types import CellType, CodeType, FunctionType
from typing import Any

_ATTRIBUTES = (*WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")

_kept: dict[int, Any] = {}


def reduce(code: object) -> tuple[Any, ...]:
    """Of a class, a module or a function. What a function encloses is data, and is copied."""
    if not isinstance(code, FunctionType):
        return _find, (_keep(code),)
    cells = {}
    for index, cell in enumerate(code.__closure__ or ()):
        with suppress(ValueError):  # It is still empty.
            cells[index] = cell.cell_contents
    state = {name: getattr(code, name) for name in _ATTRIBUTES}, cells
    # In two steps, since a function may enclose itself.
    return _new_function, (_keep(code.__code__), _keep(code.__globals__)), state, None, None, _fill


def forget() -> None:
    _kept.clear()


def _keep(thing: object) -> int:
    _kept[id(thing)] = thing
    return id(thing)


def _find(key: int) -> Any:
    return _kept[key]


def _new_function(code_key: int, globals_key: int) -> FunctionType:
    code: CodeType = _find(code_key)
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, _find(globals_key), closure=cells)


def _fill(function: FunctionType, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in cells.items():
        (function.__closure__ or ())[index].cell_contents = value
