"""The functions of the top level: `remote`, `get`, `put`, `wait` and their kin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, Protocol, TypeVar, overload

from localray.actor import ActorClass
from localray.calls import options as opt
from localray.calls.handles import ActorHandle, weak_handle
from localray.calls.interface import METHOD_OPTIONS
from localray.client import current, portability
from localray.client.client import Client
from localray.client.generators import ObjectRefGenerator
from localray.client.owners import client_of
from localray.client.refs import Entry, ObjectRef, creation_site, ref_to
from localray.core.ids import TASK_ID_SIZE
from localray.core.refusals import TypeOrAssertionError, TypeOrValueError, ValueOrAssertionError
from localray.core.text import check_name
from localray.driver.access import connected
from localray.exceptions import RayError
from localray.protocol.messages import FindActor, KillActor, ListActorNames, Origin
from localray.protocol.values import blob_of
from localray.remote_function import RemoteFunction

R = TypeVar("R")
W = TypeVar("W", bound="ObjectRef[Any] | ObjectRefGenerator[Any]")
F = TypeVar("F", bound=Callable[..., Any])


class _Decorator(Protocol):
    @overload
    def __call__(self, cls: type[R], /) -> ActorClass[R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[..., R], /) -> RemoteFunction[R]: ...


@overload
def remote(cls: type[R], /) -> ActorClass[R]: ...  # type: ignore[overload-overlap]
@overload
def remote(function: Callable[..., R], /) -> RemoteFunction[R]: ...
@overload
def remote(**options: Any) -> _Decorator: ...
def remote(*args: Any, **options: Any) -> Any:
    """Make a function a task, or a class an actor: `@remote` or `@remote(num_cpus=2, ...)`."""

    def decorate(target: Any) -> Any:
        if isinstance(target, type):
            return ActorClass(target, options)
        if isinstance(target, ActorClass | RemoteFunction):
            raise TypeError(f"{target!r} is remote already. To change it, use .options(...).")
        if not callable(target):
            raise TypeOrAssertionError(
                f"@remote applies to a function or a class, but got {target!r}."
            )
        return RemoteFunction(target, options)

    if len(args) > 1:
        raise TypeOrAssertionError(
            "@remote takes a function or a class. Give its options by keyword."
        )
    if args and options:
        portability.note_refused("remote(target, **options)")
    elif not (args or options):
        portability.note_refused("remote() with empty brackets")
    return decorate(args[0]) if args else decorate


@overload
def method(function: F, /) -> F: ...
@overload
def method(**options: Any) -> Callable[[F], F]: ...
def method(*args: Any, **options: Any) -> Any:
    """Give an actor's method default options: `@method(num_returns=2)`."""
    opt.validate(options, opt.METHOD, "actor methods", ValueOrAssertionError)
    if "name" in options or "_labels" in options:
        portability.note_refused("name or _labels in @method")
    if len(args) > 1 or not all(map(callable, args)):
        raise TypeOrAssertionError("@method takes a method. Give its options by keyword.")

    def decorate(function: F) -> F:
        setattr(getattr(function, "__func__", function), METHOD_OPTIONS, options)
        return function

    return decorate(args[0]) if args else decorate


@overload
def get(object_refs: ObjectRef[R], *, timeout: float | None = None) -> R: ...
@overload
def get(object_refs: Sequence[ObjectRef[R]], *, timeout: float | None = None) -> list[R]: ...
def get(object_refs: Any, *, timeout: float | None = None, _use_object_store: bool = False) -> Any:
    """Wait for the value of a ref, or for the values of a list of refs.

    Raises a task's error, or GetTimeoutError. As in Ray, a `timeout` of -1 means no limit.
    Arrays in a value are read-only.
    """
    __tracebackhide__ = True
    if timeout is not None:
        timeout = None if timeout == -1 else _seconds(timeout)
    try:
        if type(object_refs) is ObjectRef:
            entry = object_refs._entry
            return client_of(entry).waiting.get_one(entry, timeout)
        if not isinstance(object_refs, list):
            if isinstance(object_refs, ObjectRefGenerator):
                return object_refs  # As in Ray, so code for "dynamic" also works when streaming.
            raise ValueError(
                f"Invalid type of object refs, {type(object_refs)}, is given. get() takes an "
                "ObjectRef or a list of ObjectRefs, which .remote() and put() return."
            )
        client, entries = _entries(object_refs, "get")
        return client.waiting.get_all(entries, timeout)
    except RayError as error:
        error.__traceback__ = None  # The way through our code says nothing about the cause.
        raise


def put(value: R, *, _owner: None = None, _tensor_transport: str | None = None) -> ObjectRef[R]:
    """Store a copy of a value once, so that many tasks can use it."""
    if _owner is not None:
        raise ValueError("put() takes no _owner. Leave it out: an object outlives its creator.")
    if type(value) is ObjectRef:
        raise TypeError(
            "Calling put() on an ObjectRef is not allowed. To store the ref itself, wrap it in a "
            "list."
        )
    client = current.client or connected()
    payload, keeps = client.serializer.pack(value, "the value given to put()", "value")
    entry = Entry(client.ids.for_object(), client.objects, payload, keeps)
    if keeps and (blob := blob_of(payload)):
        site = (
            creation_site("put object") if client.context.config.record_ref_creation_sites else ""
        )
        origin = Origin(blob.id, entry.id, site, False)
        client.reactor.call_eventually(client.control.send_unhurried, origin)
    return ref_to(entry)


def wait(
    ray_waitables: list[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Wait until `num_returns` of the refs are ready, or for `timeout` seconds.

    Returns at most that many ready refs, and the rest. Both lists keep the given order. A
    generator is ready when `next` would not wait. With `fetch_local`, a large object on another
    node is copied to this one, and is ready once it has arrived.
    """
    if not isinstance(ray_waitables, list):
        raise TypeError(f"wait() expected a list of ObjectRefs, but got {type(ray_waitables)}.")
    if timeout is not None:
        timeout = _seconds(timeout)
    client, entries = _entries(ray_waitables, "wait", generators=True)
    if not entries:
        return [], []
    if len(set(entries)) != len(entries):
        raise ValueError("wait() requires a list of unique ObjectRefs. Remove the repeated ones.")
    if not isinstance(num_returns, Integral):
        if not (isinstance(num_returns, float) and num_returns % 1 == 0):
            raise TypeError(f"num_returns must be an int, but got {num_returns!r}.")
        num_returns = int(num_returns)
    if not 0 < num_returns <= len(entries):
        raise ValueError(
            f"num_returns must be from 1 to the number of refs, {len(entries)}, but got "
            f"{num_returns}."
        )
    found = client.waiting.wait(entries, num_returns, timeout, fetch_local)
    rest = list(ray_waitables)
    ready = [rest.pop(index) for index in reversed(found)]
    return ready[::-1], rest


def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any],
    *,
    force: bool = False,
    recursive: bool = True,
) -> None:
    """Cancel the task or actor call behind a ref or generator. One that has finished is left alone.

    A running task gets KeyboardInterrupt, or with `force` its worker is killed. `recursive` also
    cancels what it submitted.
    """
    if isinstance(ray_waitable, ObjectRefGenerator):
        ray_waitable = ray_waitable.completed()
    if not isinstance(ray_waitable, ObjectRef):
        raise TypeError(
            f"cancel() takes an ObjectRef, but got {type(ray_waitable)}. For an actor, use kill()."
        )
    entry = ray_waitable._entry
    client = client_of(entry)
    if force and not client.control.on_reactor():
        task = client.control.block(
            lambda done: done(client.tasks.unfinished.get(entry.id[:TASK_ID_SIZE]))
        )
        if task and task.template.actor:
            raise ValueError("force=True is not supported for actor calls. Use kill() instead.")
    client.reactor.call_soon(client.tasks.cancel, entry.id, force, recursive, entry.borrowed)


def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """End an actor at once, without its exit hooks. Its unfinished calls fail."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(
            f"kill() is only supported for actors, but got {type(actor)}. For a task, use cancel()."
        )
    entry = actor._target.entry
    client = client_of(entry)
    request = KillActor(entry.id, bool(no_restart))
    if client.control.on_reactor():  # From a __del__.
        client.objects.tell(request)
    else:
        client.collect_coverage()
        client.control.ask(request)


def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """Find a named actor. As in Ray, the handle does not keep it alive."""
    if name is None:
        raise TypeOrValueError("name must be a non-empty string, but got None.")
    check_name("name", name)
    if namespace is not None:
        check_name("namespace", namespace)
    client = connected()
    namespace = namespace or client.context.job.namespace
    if found := client.control.ask(FindActor(name, namespace)):
        return weak_handle(client, found.id, found.interface)
    failure = f"Failed to look up actor with name {name!r} in namespace {namespace!r}."
    names = client.control.ask(ListActorNames())
    if other := next((space for space, its in names if its == name and space != namespace), None):
        raise ValueError(
            f"{failure} There is one in the namespace {other!r}: use get_actor({name!r}, "
            f"namespace={other!r}), or give both programs the same init(namespace=...)."
        )
    raise ValueError(
        f"{failure} It was never created there, or it has died: an actor that is not detached "
        "ends with its last handle."
    )


def _seconds(timeout: object) -> float:
    if not isinstance(timeout, int | float | Real):
        raise TypeError(f"timeout must be a number of seconds or None, but got {timeout!r}.")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be non-negative, or None for no limit, but got {timeout}.")
    return float(timeout)


def _entries(
    refs: list[Any], function: str, *, generators: bool = False
) -> tuple[Client, list[Entry]]:
    # One pass for the usual list, since a loop over `wait` brings a long one each time.
    client = current.client
    table = client.objects if client else None
    try:
        entries = [ref._entry for ref in refs if ref._entry.table is table]
        if client and len(entries) == len(refs):
            return client, entries
    except AttributeError:
        pass  # Not all are refs.
    known = (ObjectRef, ObjectRefGenerator) if generators else (ObjectRef,)
    for index, kind in enumerate(map(type, refs)):
        if kind not in known:
            remedy = "Pass only what .remote() or put() returned."
            raise TypeError(
                f"{function}() expected a list of ObjectRefs, but item {index} is a {kind}. "
                + ("Iterate over it for its refs." if kind is ObjectRefGenerator else remedy)
            )
    entries = [ref._entry if type(ref) is ObjectRef else ref._head() for ref in refs]
    client = client_of(entries[0]) if entries else connected()
    return client, list(map(client.objects.borrow, entries))
