"""What a handle must know of its actor's class. It travels with the handle; the class does not."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from localray.calls.options import METHOD, Options, validate
from localray.calls.signature import ANYTHING, Parameters, Signature, parameters_of
from localray.client.objects import pickling
from localray.core.text import printable

METHOD_OPTIONS = "__localray_options__"  # Where `@method` leaves its options on a function.
# Where a function may have a decorator for its submission, which takes `(args, kwargs)`.
INVOCATION_DECORATOR = "__ray_invocation_decorator__"


class Method(NamedTuple):
    parameters: Parameters
    options: Options
    is_generator: bool = False
    wraps_generator: bool = False  # Its decorator may hand the generator on, or use it up.
    invocation_decorator: Callable[..., Any] | None = None


_BUILT_IN = {
    "__ray_ready__": Method((), {}),
    "__ray_terminate__": Method((), {}),
    "__ray_call__": Method((("fn", 0, False), *ANYTHING), {}),
}


class ClassInterface:
    def __init__(self, name: str, methods: dict[str, Method], is_async: bool) -> None:
        self.name = name
        self.methods = methods
        self.is_async = is_async
        self.signatures = {
            key: Signature(f"{name}.{key}", method.parameters) for key, method in methods.items()
        }

    @classmethod
    def of(cls, actor_class: type) -> ClassInterface:
        methods = dict(_BUILT_IN)
        is_async = False
        for name in dir(actor_class):
            member: Any = getattr(actor_class, name, None)
            if not _is_method(name, member):
                continue
            is_static = isinstance(inspect.getattr_static(actor_class, name), staticmethod)
            is_async |= inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
            methods[name] = Method(
                parameters_of(member, drop_self=not (is_static or inspect.ismethod(member))),
                _options_of(member),
                _is_generator(member),
                _is_generator(inspect.unwrap(member)),
                getattr(member, INVOCATION_DECORATOR, None),
            )
        return cls(printable(actor_class.__name__), methods, is_async)

    @cached_property
    def encoded(self) -> bytes:
        return pickling.dumps((self.name, self.methods, self.is_async))


class Interface(NamedTuple):
    """The class's, and what the options of one actor add."""

    cls: ClassInterface
    ordered_groups: frozenset[str]  # No call of these overtakes one that waits for its inputs.
    max_task_retries: int
    max_pending_calls: int
    groups: tuple[str, ...]  # Those that can run a call.
    has_history: bool
    writable_args: bool
    most_unread: int = -1  # Of the items of each of its generators.

    def encode(self) -> bytes:
        return pickle.dumps((self.cls.encoded, *self[1:]))


@lru_cache(maxsize=256)
def decode(encoded: bytes) -> Interface:
    cls, *rest = pickle.loads(encoded)
    return Interface(ClassInterface(*pickle.loads(cls)), *rest)


def _options_of(method: object) -> Options:
    """Libraries that make methods give them options as attributes, the way Ray's `@method` does."""
    if not (marks := getattr(method, "__dict__", None)):
        return {}
    marked = {name: marks[key] for name in METHOD if (key := f"__ray_{name}__") in marks}
    validate(marked, METHOD, "actor methods")
    return {**marked, **getattr(method, METHOD_OPTIONS, {})}


def _is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _is_method(name: str, member: Any) -> bool:
    if name in ("__class_getitem__", "__init_subclass__", "__subclasshook__", "__new__"):
        return False
    # The last is a method under a decorator that is an object, such as functools.lru_cache.
    return (
        inspect.isfunction(member)
        or inspect.ismethod(member)
        or (callable(member) and hasattr(member, "__wrapped__") and not isinstance(member, type))
    )
