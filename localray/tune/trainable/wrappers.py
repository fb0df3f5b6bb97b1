"""Trainables with arguments or resources attached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import localray
from localray.tune.resources import PlacementGroupFactory, as_factory
from localray.tune.trainable.registry import look_up


def with_parameters(trainable: Any, **kwargs: Any) -> Any:
    """Pass large objects to a function, or to the `setup` of a class, by keyword.

    They are stored once for all trials, and are no part of the config or the saved experiment.
    """
    name, inner = look_up(trainable)
    if not isinstance(inner, type):
        return _Function(name, inner, kwargs, getattr(inner, "default_resource_request", None))

    def setup(self: Any, config: dict[str, Any], **more: Any) -> None:
        inner.setup(self, config, **{**_fetched(kwargs), **more})  # type: ignore[attr-defined]

    return type(name, (inner,), {"setup": setup})


def with_resources(trainable: Any, resources: Any) -> Any:
    """Say what each trial needs: a dict, a PlacementGroupFactory, or a function of its config."""
    name, inner = look_up(trainable)
    fixed = None if callable(resources) else as_factory(resources)

    def request(config: dict[str, Any]) -> Any:
        return fixed or resources(config)

    if not isinstance(inner, type):
        return _Function(name, inner, {}, request)
    return type(name, (inner,), {"default_resource_request": staticmethod(request)})


def resources_of(trainable: Any, config: dict[str, Any]) -> PlacementGroupFactory:
    request = getattr(trainable, "default_resource_request", None)
    return as_factory((request and request(config)) or {"CPU": 1})


class _Function:
    def __init__(
        self, name: str, function: Callable[..., Any], kwargs: dict[str, Any], request: Any
    ) -> None:
        self.__name__ = name
        self._function = function
        self._kwargs = kwargs
        self.default_resource_request = request

    def __call__(self, config: dict[str, Any], **more: Any) -> Any:
        return self._function(config, **{**_fetched(self._kwargs), **more})


def _fetched(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: localray.get(value) if isinstance(value, localray.ObjectRef) else value
        for name, value in kwargs.items()
    }
