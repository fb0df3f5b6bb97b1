"""Results in the order that they become ready."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from localray.api import get
from localray.client.owners import client_of
from localray.client.refs import Entry, ObjectRef, ref_to
from localray.client.waiting.completions import Completions

_WAIT_OPTIONS = ("timeout", "fetch_local")


def as_completed(
    refs: Iterable[ObjectRef[Any]],
    *,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Yield the value of each ref as it becomes ready, or with `yield_obj_refs` the ref.

    It lets go of a ref once it has yielded it. `chunk_size` and the options of `wait` have no
    effect.
    """
    _check(chunk_size, kwargs)
    waiting = list(refs)
    if len(set(map(_entry_of, waiting))) < len(waiting):
        raise ValueError("as_completed() requires unique ObjectRefs. Remove the repeated ones.")
    waiting.reverse()
    return _yield_as_ready((waiting.pop() for _ in range(len(waiting))), None, yield_obj_refs)


def map_unordered(
    fn: Any,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Call `fn.remote(item)` for each item, and yield the results as `as_completed` does.

    At most `backpressure_size` calls are started and not yet yielded. None sets no limit.
    """
    _check(chunk_size, kwargs)
    if not hasattr(fn, "remote"):
        raise TypeError(f"map_unordered() takes a remote function, but got {fn!r}. Use @remote.")
    if backpressure_size is not None and backpressure_size < 1:
        raise ValueError(f"backpressure_size must be positive or None, not {backpressure_size}.")
    return _yield_as_ready(map(fn.remote, items), backpressure_size, yield_obj_refs)


def _yield_as_ready(
    refs: Iterator[ObjectRef[Any]], limit: int | None, yield_refs: bool
) -> Iterator[Any]:
    def draw(count: int | None) -> list[Entry]:
        return list(map(_entry_of, itertools.islice(refs, count)))

    if not (first := draw(limit)):
        return
    client = client_of(first[0])
    completions = Completions(client.reactor, client.objects, client.waiting)
    try:
        completions.add(first)
        del first
        while completions.pending:
            ref = ref_to(completions.take())
            yield ref if yield_refs else get(ref)
            del ref
            client.control.check_can_block()  # After shutdown(), a call would start a runtime.
            completions.add(draw(1))
    finally:
        completions.close()


def _entry_of(ref: object) -> Entry:
    if type(ref) is not ObjectRef:
        raise TypeError(
            f"Expected an ObjectRef, but got a {type(ref)}. Pass only what .remote() or put() "
            "returned, from functions with one result."
        )
    client_of(ref._entry)
    return ref._entry


def _check(chunk_size: int, options: dict[str, Any]) -> None:
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, but got {chunk_size}.")
    for name in options:
        if name not in _WAIT_OPTIONS:
            raise TypeError(f"Unexpected keyword argument {name!r}. Leave it out.")
