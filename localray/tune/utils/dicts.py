"""Nested dicts, such as configs and results: flattened, merged and looked into."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

Dict = dict[Any, Any]


def flatten_dict(
    dt: Dict, delimiter: str = "/", prevent_delimiter: bool = False, flatten_list: bool = False
) -> Dict:
    """`{"a": {"b": 1}}` becomes `{"a/b": 1}`, in a new dict of the same class.

    `prevent_delimiter` refuses keys that could not be split again. With `flatten_list`, the items
    of lists are named by their positions.
    """

    def leaves(node: Dict | list[Any]) -> Iterator[tuple[Any, Any]]:
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if prevent_delimiter and isinstance(key, str) and delimiter in key:
                raise ValueError(
                    f"Found delimiter `{delimiter}` in key {key!r}. Rename the key, or choose "
                    "another delimiter."
                )
            if isinstance(value, dict) or (flatten_list and isinstance(value, list)):
                yield from ((f"{key}{delimiter}{inner}", leaf) for inner, leaf in leaves(value))
            else:
                yield key, value

    flat = copy.copy(dt)
    flat.clear()
    flat.update(dict(leaves(dt)))
    return flat


def unflatten_dict(dt: Dict, delimiter: str = "/") -> Dict:
    """`{"a/b": 1}` becomes `{"a": {"b": 1}}`, in new dicts of the same class."""
    nested = type(dt)()
    for name, value in dt.items():
        *parents, last = name.split(delimiter)
        node = nested
        for parent in parents:
            node = node.setdefault(parent, type(dt)())
            if not isinstance(node, dict):
                raise TypeError(f"Cannot unflatten {name!r}, because {parent!r} has a value too.")
        node[last] = value
    return nested


def unflattened_lookup(flat_key: str, lookup: Any, delimiter: str = "/", **kwargs: Any) -> Any:
    """`"a/0/b"` gives `lookup["a"][0]["b"]`, or if that is missing the `default`, if given."""
    if flat_key in lookup:
        return lookup[flat_key]
    node = lookup
    try:
        for key in flat_key.split(delimiter):
            if not isinstance(node, Mapping | list | tuple):
                raise KeyError(key)
            node = node[key] if isinstance(node, Mapping) else node[int(key)]
    except LookupError:
        if "default" not in kwargs:
            raise
        return kwargs["default"]
    return node


def deep_update(
    original: Dict,
    new_dict: Dict,
    new_keys_allowed: bool = False,
    allow_new_subkey_list: Collection[Any] | None = None,
    override_all_if_type_changes: Collection[Any] | None = None,
    override_all_key_list: Collection[Any] | None = None,
) -> Dict:
    """Merge `new_dict` into `original` at every depth, and return that.

    The lists name top-level keys: those below which new keys are allowed, those whose dict is
    replaced whole if its "type" changes, and those whose dict is always replaced whole.
    """
    for key, new in new_dict.items():
        if key not in original and not new_keys_allowed:
            raise ValueError(f"Unknown config parameter `{key}`. Choose from {list(original)}.")
        old = original.get(key)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            original[key] = new
            continue
        changes_type = "type" in old and "type" in new and old["type"] != new["type"]
        if key in (override_all_key_list or ()) or (
            changes_type and key in (override_all_if_type_changes or ())
        ):
            original[key] = new
        else:
            deep_update(old, new, new_keys_allowed or key in (allow_new_subkey_list or ()))
    return original


def merge_dicts(d1: Dict, d2: Dict) -> Dict:
    """A deep copy of `d1`, with `d2` merged into it at every depth."""
    return deep_update(copy.deepcopy(d1), d2, new_keys_allowed=True)
