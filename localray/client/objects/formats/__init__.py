"""How the values of numpy, pandas, Arrow and torch are stored, so that they are read in place.

Each library has a module of its name here, which is imported with the first of its values. The
module's `reducer_for(cls)` gives the reducer of a class, or None where pickle does well unaided.
`plain_arrays` and `closures` are shorter ways for two very common kinds of value, and
`definitions` is for what pickle cannot send at all.
"""

import copyreg
from importlib import import_module
from weakref import WeakKeyDictionary

from localray.client.objects.formats.buffers import Reducer

_LIBRARIES = frozenset({"numpy", "pandas", "pyarrow", "torch"})

# Weak, because a class that was sent by value may hold object refs.
_reducers: WeakKeyDictionary[type, Reducer | None] = WeakKeyDictionary()


def reducer_for(cls: type) -> Reducer | None:
    try:
        reducer = _reducers[cls]
    except KeyError:
        reducer = _reducers[cls] = _find_reducer(cls)
    return None if reducer is None or cls in copyreg.dispatch_table else reducer


def _find_reducer(cls: type) -> Reducer | None:
    packages = {str(getattr(base, "__module__", "")).partition(".")[0] for base in cls.__mro__}
    for library in sorted(packages & _LIBRARIES):
        try:
            module = import_module(f"{__name__}.{library}")
        except (ImportError, AttributeError):
            continue  # The library is very old, or a test's stand-in. Its own pickling still works.
        reducer: Reducer | None = module.reducer_for(cls)
        if reducer:
            return reducer
    return None
