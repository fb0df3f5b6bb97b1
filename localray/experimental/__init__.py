"""What Ray keeps in `ray.experimental`."""

from typing import Any

from localray.client.owners import client_of
from localray.client.refs import ObjectRef
from localray.experimental import internal_kv
from localray.protocol.messages import FindCopies
from localray.protocol.values import blob_of, inline_size

__all__ = ["get_object_locations", "internal_kv"]


def get_object_locations(
    obj_refs: list[ObjectRef[Any]], timeout_ms: int = -1
) -> dict[ObjectRef[Any], dict[str, Any]]:
    """For each ref, the `node_ids` that store it and its `object_size`.

    A small object is in no store, and a pending one has no size yet. The answer does not wait
    for any object, so `timeout_ms` has no effect.
    """
    if not isinstance(obj_refs, list) or not all(isinstance(r, ObjectRef) for r in obj_refs):
        raise TypeError(f"get_object_locations() takes a list of ObjectRefs, not {obj_refs!r}.")
    locations = {}
    for ref in obj_refs:
        entry = ref._entry
        client = client_of(entry)
        client.waiting.wait([entry], 1, timeout=0)
        size, nodes = None if entry.value is None else inline_size(entry.value), []
        if blob := blob_of(entry.value):
            size, (nodes,) = sum(blob.sizes), client.control.ask(FindCopies([blob.id]))
        locations[ref] = {"node_ids": [node.hex() for node in nodes], "object_size": size}
    return locations
