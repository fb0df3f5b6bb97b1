"""Gets a deployment's class to its replicas, even if it refers to what cannot be pickled."""

from __future__ import annotations

import importlib
import re
import runpy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import localray as ray
from localray.serve import asgi
from localray.serve.deployment import Application, Deployment

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MAIN_GUARD = re.compile(rb"""(?m)^if\s+__name__\s*==\s*['"]__main__['"]""")

is_importing: ContextVar[bool] = ContextVar("is_importing", default=False)


def pack(application: Application) -> ray.ObjectRef[Any]:
    """Store what a replica is made from: the class or function, and the arguments."""
    target, name = application.deployment.func_or_class, application.deployment.name
    arguments = application.args, application.kwargs
    asgi.prepare(target)
    try:
        return ray.put((target, *arguments))
    except TypeError as error:
        refusal = error
    module, path = _home_of(target)
    if module and module != "__main__":
        return _put_arguments(name, _Call(_import, module, path), *arguments)
    try:
        with _new_locks():
            return ray.put((target, *arguments))
    except TypeError as error:
        refusal = error
    script = getattr(sys.modules["__main__"], "__file__", "") if module else ""
    if Path(script).is_file() and _MAIN_GUARD.search(Path(script).read_bytes()):
        return _put_arguments(
            name, _Call(_run_script, str(Path(script).resolve()), path), *arguments
        )
    # This raises if it is the arguments that cannot be pickled.
    _put_arguments(name, None, *arguments)
    raise TypeError(
        f"Deployment {name!r} cannot be sent to its replicas. {refusal}\nDefine it at the top "
        "level of a module, or of a script that deploys under `if __name__ == '__main__'`, and "
        "replicas will import it instead. Or make that object in the constructor."
    )


def _put_arguments(name: str, *parts: Any) -> ray.ObjectRef[Any]:
    try:
        return ray.put(parts)
    except TypeError as error:
        raise TypeError(f"The arguments of {name}.bind() cannot be pickled. {error}") from None


class _Call:
    """Unpickles as what the function returns."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _home_of(target: Any) -> tuple[str, str]:
    """Find the module and the global by which the target can be imported, or return "" twice."""
    own = sys.modules.get(target.__module__)
    # `serve.ingress(app)()` makes a class that belongs to no module, so any may have it.
    for module in [own] if own else list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if _unwrap(value) is target:
                return module.__name__, name
    return "", ""


def _unwrap(value: Any) -> Any:
    if type(value) is Application:
        value = value.deployment
    return value.func_or_class if type(value) is Deployment else value


def _import(module: str, name: str) -> Any:
    with _importing():
        return _unwrap(getattr(importlib.import_module(module), name))


def _run_script(path: str, name: str) -> Any:
    with _importing():
        names = runpy.run_path(path, run_name="__serve_main__")
    if name not in names:
        raise ImportError(f"{path} must define {name} outside `if __name__ == '__main__'`.")
    return _unwrap(names[name])


@contextmanager
def _importing() -> Iterator[None]:
    token = is_importing.set(True)
    try:
        yield
    finally:
        is_importing.reset(token)


@contextmanager
def _new_locks() -> Iterator[None]:
    """Each replica gets locks of its own, which nobody holds."""
    for kind in _LOCKS:
        ray.util.register_serializer(kind, serializer=_is_reentrant, deserializer=_new_lock)
    try:
        yield
    finally:
        for kind in _LOCKS:
            ray.util.deregister_serializer(kind)


def _is_reentrant(lock: object) -> bool:
    return type(lock) is _LOCKS[1]


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()
