"""`serve.ingress`: gives a class an ASGI app, whose routes may be its methods."""

from __future__ import annotations

import copyreg
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import new_class
from typing import Any

from localray.serve.context import get_replica_context

_APP = "__serve_asgi_app__"  # Holds a tuple, or an app that is a function would become a method.
_GLOBALS = "__serve_app_globals__"
BUILD_HOOK = "__serve_build_asgi_app__"


def ingress(app: Any = None) -> Callable[..., Any]:
    """A class decorator that has a FastAPI app, or any ASGI app, answer the class's HTTP requests.

    `app` may be a function without arguments, which each replica calls to make the app. With no
    `app`, each replica calls the method `__serve_build_asgi_app__` after the constructor.
    """
    if app is not None and not callable(app):
        raise TypeError(f"serve.ingress takes an ASGI app or a function, but got {app!r}.")

    def decorate(cls: Any = None) -> Any:
        if cls is None:
            cls = type("ASGIIngressDeployment", (), {"__module__": None})
        if not inspect.isclass(cls):
            raise ValueError(
                f"@serve.ingress must be used with a class, but got {cls!r}. Put it below "
                "@serve.deployment."
            )
        if app is None and not hasattr(cls, BUILD_HOOK):
            raise ValueError(f"serve.ingress() needs an app, or a class that has {BUILD_HOOK}.")
        names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        names |= {_APP: (app,), _GLOBALS: _globals_that_hold(app, cls)}
        return new_class(cls.__name__, (cls,), {}, lambda it: it.update(names))

    return decorate


def is_ingress(cls: Any) -> bool:
    return hasattr(cls, _APP)


def prepare(cls: Any) -> None:
    """Make the class's routes ready to travel.

    Call this before the class is pickled, while the names in its annotations can still be found.
    """
    mend_pickling()
    if is_ingress(cls):
        _bind_methods(getattr(cls, _APP)[0], cls)


def mend_pickling() -> None:
    """Let an app's state be unpickled, which would otherwise recurse in its `__getattr__`."""
    if structures := sys.modules.get("starlette.datastructures"):
        copyreg.pickle(structures.State, lambda state: (structures.State, (state._state,)))


async def app_of(instance: Any) -> Any:
    """Return the ASGI app of the user's object. This runs in a replica."""
    (app,) = getattr(instance, _APP)
    # The app is a copy, and a module that its routes have imported has made another. A route that
    # says `app.state` must get the one that the lifespan is given.
    for module, name in getattr(instance, _GLOBALS):
        if module in sys.modules:
            setattr(sys.modules[module], name, app)
    if app is None:
        app = getattr(instance, BUILD_HOOK)
    if inspect.isroutine(app) and not _takes_three(app):
        app = app()
        app = await app if inspect.isawaitable(app) else app
    if not callable(app):
        raise TypeError(f"The builder of the ingress must return an ASGI app, but gave {app!r}.")
    _bind_methods(app, type(instance))
    return app


def _globals_that_hold(app: Any, cls: type) -> list[tuple[str, str]]:
    """Find the globals that refer to the app, as pairs of a module and a name.

    Only the modules of the class and of the routes are searched.
    """
    if app is None or inspect.isroutine(app):
        return []
    homes = {getattr(each, "__module__", "") for each in (cls, *(r.endpoint for r in _routes(app)))}
    return [
        (home, name)
        for home in (homes - {"__main__"}) & sys.modules.keys()
        for name, value in vars(sys.modules[home]).items()
        if value is app
    ]


def _takes_three(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


async def _instance() -> Any:
    return get_replica_context().servable_object


def _bind_methods(app: Any, cls: type) -> None:
    """FastAPI has taken `self` for a query parameter. Make it a dependency, and redo the route."""
    if "fastapi" not in sys.modules:
        return
    from fastapi import Depends
    from fastapi.routing import APIRoute, APIWebSocketRoute

    # Methods are matched by name, since a decorator above the route's may have replaced the
    # function that the class holds.
    owners = {base.__qualname__ for base in cls.__mro__}
    for route in _routes(app):
        endpoint: Any = getattr(route, "endpoint", None)
        if not isinstance(route, APIRoute | APIWebSocketRoute) or not inspect.isfunction(endpoint):
            continue
        owner, _, name = endpoint.__qualname__.rpartition(".")
        is_static = isinstance(inspect.getattr_static(cls, name, None), staticmethod)
        signature = _evaluated_signature(endpoint)
        parameters = list(signature.parameters.values())
        if owner in owners and parameters and not is_static:
            first, *rest = (each.replace(kind=each.KEYWORD_ONLY) for each in parameters)
            # It stays positional, or the method could not be inspected when a handle calls it.
            first = first.replace(
                kind=first.POSITIONAL_OR_KEYWORD, default=Depends(_instance), annotation=first.empty
            )
            endpoint.__signature__ = signature.replace(parameters=[first, *rest])  # type: ignore[attr-defined]
            _redo(route, APIRoute if isinstance(route, APIRoute) else APIWebSocketRoute, app)
        else:
            endpoint.__signature__ = signature  # type: ignore[attr-defined]


def _redo(route: Any, kind: Any, app: Any) -> None:
    names = list(inspect.signature(kind).parameters)
    known = {"dependency_overrides_provider": app, **vars(route)}
    if known.get("stream_item_type") is not None:
        del known["response_model"]  # FastAPI finds the items' type only while this is not given.
    kind.__init__(route, **{name: known[name] for name in names if name in known})


def _evaluated_signature(function: Any) -> inspect.Signature:
    """Return the signature with its annotations evaluated.

    A function that is pickled by value leaves behind the names that only its annotations use, so a
    replica could not evaluate them.
    """
    signature, hints = inspect.signature(function), {}
    with suppress(Exception):  # FastAPI will say what is wrong with them, if it matters.
        hints = typing.get_type_hints(function, include_extras=True)

    def evaluated(name: str, annotation: Any) -> Any:
        hint = hints.get(name, annotation) if isinstance(annotation, str) else annotation
        return None if hint is type(None) else hint

    parameters = signature.parameters.items()
    return signature.replace(
        parameters=[p.replace(annotation=evaluated(n, p.annotation)) for n, p in parameters],
        return_annotation=evaluated("return", signature.return_annotation),
    )


def _routes(app: Any) -> Iterator[Any]:
    """Yield every route, including those in routers, in mounted apps and behind middleware."""
    while app is not None and not hasattr(app, "routes"):
        app = getattr(app, "app", None)
    for route in getattr(app, "routes", ()):
        if hasattr(route, "endpoint"):
            yield route
        else:
            yield from _routes(getattr(route, "original_router", route))
