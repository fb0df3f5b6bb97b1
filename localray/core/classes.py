"""How a class that travels by value arrives. Where it was defined, it keeps all that it has.

cloudpickle alone would give the original the attributes of its copy, and so methods with copies of
their globals. It would also define the class anew each time, which runs `__init_subclass__`.

Stored pickles name `create` and `fill`, so those two cannot move or take other arguments.
"""

import inspect
import os
import sys
from abc import ABCMeta
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

from localray.core import hints, locks

_ids: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_by_id: WeakValueDictionary[bytes, type] = WeakValueDictionary()
_copies: WeakSet[type] = WeakSet()
_creating = locks.reentrant()


def reduce(cls: type, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """Wrap cloudpickle's reduction, which makes an empty class and then sets its state."""
    make, arguments, state, _, _, set_state = reduction
    if _has_plain_slots(cls):
        # Otherwise the copy's instances have a `__dict__`, which the original's cannot take back.
        arguments[3]["__slots__"] = vars(cls)["__slots__"]
    if sys.version_info >= (3, 14) and (annotations := hints.of(cls)):
        state[0]["__annotations__"] = annotations  # cloudpickle drops the code that makes them.
    id = _ids.setdefault(cls, os.urandom(16))
    _by_id[id] = cls
    return create, (id, make, arguments), (set_state, state), None, None, fill


def _has_plain_slots(cls: type) -> bool:
    """`NamedTuple` and other metaclasses make slots themselves, and may refuse to be given any."""
    is_plain = type(cls) in (type, ABCMeta) and not issubclass(cls, tuple)
    return is_plain and "__slots__" in vars(cls) and not cls.__dictoffset__


def create(id: bytes, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    with _creating:
        if (cls := _by_id.get(id)) is None:
            # `make` finds a class that has left here through cloudpickle itself, by that one's id.
            is_known = arguments[-2] in _DYNAMIC_CLASS_TRACKER_BY_ID
            cls = make(*arguments)
            if not is_known:
                _copies.add(cls)
            _ids.setdefault(cls, id)
            _by_id[id] = cls
    return cls


def fill(cls: type, filling: tuple[Callable[[type, Any], object], Any]) -> None:
    """A copy follows each newer one that arrives, as on Ray. An original only has blanks filled."""
    set_state, state = filling
    if cls in _copies:
        set_state(cls, state)
        return
    for name, value in state[0].items():
        is_data = not (name.startswith("__") or hasattr(type(value), "__get__") or value is None)
        if is_data and inspect.getattr_static(cls, name, None) is None:
            setattr(cls, name, value)
