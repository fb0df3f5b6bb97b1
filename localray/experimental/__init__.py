"""What Ray keeps in `ray.experimental`, and `in_store`."""

from collections.abc import Iterator
from typing import Any, TypeVar, cast

from localray.client import portability
from localray.client.objects.serializer import InStore
from localray.client.owners import client_of
from localray.client.refs import ObjectRef
from localray.experimental import internal_kv
from localray.protocol.messages import FindCopies
from localray.protocol.values import Value, blob_of, inline_size

__all__ = ["get_local_object_locations", "get_object_locations", "in_store", "internal_kv"]

T = TypeVar("T")


def in_store(value: T) -> T:
    """Mark a value that is returned, yielded or given to `put`, so that it goes to the store.

    A value under 100 KiB otherwise travels through the caller, who keeps it in memory. That is
    faster for one value, but not for the many small pieces of a shuffle. Ray lacks this.
    """
    portability.note("experimental.in_store")
    return cast(T, InStore(value))


def get_object_locations(
    obj_refs: list[ObjectRef[Any]], timeout_ms: int = -1
) -> dict[ObjectRef[Any], dict[str, Any]]:
    """For each ref, the `node_ids` that store it and its `object_size`.

    A small object is in no store, and a pending one has no size yet. The answer does not wait
    for any object, so `timeout_ms` has no effect.
    """
    locations = {}
    for ref in _checked(obj_refs, "get_object_locations"):
        entry = ref._entry
        client = client_of(entry)
        client.waiting.wait([entry], 1, timeout=0)
        blob = blob_of(entry.value)
        (nodes,) = client.control.ask(FindCopies([blob.id])) if blob else ([],)
        locations[ref] = _location(entry.value, nodes)
    return locations


def get_local_object_locations(
    obj_refs: list[ObjectRef[Any]],
) -> dict[ObjectRef[Any], dict[str, Any]]:
    """As `get_object_locations`, but at once, from what this process knows. That may be stale."""
    locations = {}
    for ref in _checked(obj_refs, "get_local_object_locations"):
        value = ref._entry.value
        blob = blob_of(value)
        nodes = [blob.node, *blob.copies] if blob and blob.node else []
        locations[ref] = _location(value, nodes)
    return locations


def _checked(refs: object, function: str) -> Iterator[ObjectRef[Any]]:
    if not isinstance(refs, list) or not all(isinstance(ref, ObjectRef) for ref in refs):
        raise TypeError(f"{function}() takes a list of ObjectRefs, not {refs!r}.")
    return iter(refs)


def _location(value: Value | None, nodes: list[bytes]) -> dict[str, Any]:
    blob = blob_of(value)
    size = sum(blob.sizes) if blob else None if value is None else inline_size(value)
    return {"node_ids": [node.hex() for node in nodes], "object_size": size}
