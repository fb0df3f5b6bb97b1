"""Pickles by value the functions that no worker could import: lambdas, closures and a script's own.

The result is what cloudpickle would rebuild, but this takes fewer steps and never searches all of
`sys.modules`. That matters to programs that make a new closure for every call.
"""

import builtins
import dis
import marshal
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from localray.core import hints

_MODULE_FACTS = ("__package__", "__name__", "__path__", "__file__")  # Relative imports need them.
_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")

Namespace = dict[str, Any]


def has_no_import_path(function: FunctionType) -> bool:
    return "<" in function.__qualname__ or function.__module__ == "__main__"


def reduce(function: FunctionType, namespaces: dict[int, Namespace]) -> tuple[Any, ...]:
    """Through `namespaces`, functions that share their globals here will share them there."""
    code, source = function.__code__, function.__globals__
    namespace = namespaces.get(id(source))
    if namespace is None:
        namespace = namespaces[id(source)] = {k: source[k] for k in _MODULE_FACTS if k in source}
    used = {name: source[name] for name in _global_names(code) if name in source}
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            cells[index] = cell.cell_contents
        except ValueError:
            continue  # It is not assigned yet.
    submodules = [
        submodule
        for value in (*used.values(), *cells.values())
        if isinstance(value, ModuleType) and getattr(value, "__package__", None)
        for submodule in _submodules(value.__name__, code.co_names)
    ]
    attributes = (
        *(function.__name__, function.__qualname__, function.__module__, function.__doc__),
        *(function.__defaults__, function.__kwdefaults__, hints.of(function)),
    )
    # In two steps, since a function may refer to itself.
    state = attributes, vars(function).copy(), used, cells, submodules
    return create, (marshal.dumps(code), namespace), state, None, None, fill


def create(marshalled: bytes, namespace: Namespace) -> FunctionType:
    code = marshal.loads(marshalled)
    namespace["__builtins__"] = vars(builtins)
    return FunctionType(code, namespace, closure=tuple([CellType() for _ in code.co_freevars]))


def fill(function: Any, state: tuple[Any, ...]) -> None:
    attributes, own, used, cells, _ = state  # Unpickling the submodules has imported them.
    function.__name__, function.__qualname__, function.__module__, function.__doc__ = attributes[:4]
    function.__defaults__, function.__kwdefaults__, function.__annotations__ = attributes[4:]
    vars(function).update(own)
    function.__globals__.update(used)
    for index, value in cells.items():
        function.__closure__[index].cell_contents = value


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """Those of nested functions too. Their order is fixed, because a digest names the pickle."""
    names = [
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname in _GLOBAL_OPERATIONS
    ]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _global_names(constant)
    return tuple(dict.fromkeys(names))


def _submodules(package: str, names: tuple[str, ...]) -> Iterator[ModuleType]:
    """Those that code with these names may reach. `import a` alone need not provide `a.b`."""
    for name in names:
        if (module := sys.modules.get(path := f"{package}.{name}")) is not None:
            yield module
            yield from _submodules(path, names)
