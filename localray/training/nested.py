"""Nested dicts, seen as flat ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_SCALARS = frozenset({type(None), bool, int, float, str})


def flatten(nested: Mapping[Any, Any], delimiter: str = "/") -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a/b": 1}`."""
    if _SCALARS.issuperset(map(type, nested.values())):  # As most results are.
        return dict(nested)
    flat = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            for inner, leaf in flatten(value, delimiter).items():
                flat[f"{key}{delimiter}{inner}"] = leaf
        else:
            flat[key] = value
    return flat


def lookup(nested: Mapping[str, Any], name: str) -> Any:
    """The value that `flatten` would call `name`, or None."""
    if name in nested:
        return nested[name]
    return flatten(nested).get(name) if "/" in name else None


def without_config(result: Mapping[str, Any]) -> dict[str, Any]:
    metrics = dict(result)
    metrics.pop("config", None)
    return metrics


def copy_containers(value: Any) -> Any:
    """Copy the dicts and lists, and share the leaves, which may be large or not copyable."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_containers(item) for item in value]
    return value
