"""Trainables with arguments or resources attached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import localray
from localray.training.resources import PlacementGroupFactory, as_factory
from localray.tune.trainable.registry import look_up


def with_parameters(trainable: Any, **kwargs: Any) -> Any:
    """Pass large objects to a function, or to the `setup` of a class, by keyword.

    They are stored once for all trials, and are no part of the config or the saved experiment.
    """
    name, inner = look_up(trainable)
    parameters = _Parameters(kwargs)
    if not isinstance(inner, type):
        return _Function(name, inner, parameters, getattr(inner, "default_resource_request", None))

    def setup(self: Any, config: dict[str, Any], **more: Any) -> None:
        inner.setup(self, config, **{**parameters.fetch(), **more})  # type: ignore[attr-defined]

    return type(name, (inner,), {"setup": setup})


def with_resources(trainable: Any, resources: Any) -> Any:
    """Say what each trial needs: a dict, a PlacementGroupFactory, or a function of its config."""
    name, inner = look_up(trainable)
    is_function = callable(resources) and not isinstance(resources, PlacementGroupFactory)
    fixed = None if is_function else as_factory(resources)

    def request(config: dict[str, Any]) -> Any:
        return fixed or resources(config)

    if not isinstance(inner, type):
        return _Function(name, inner, _Parameters({}), request)
    return type(name, (inner,), {"default_resource_request": staticmethod(request)})


def resources_of(trainable: Any, config: dict[str, Any]) -> PlacementGroupFactory:
    request = getattr(trainable, "default_resource_request", None)
    return as_factory((request and request(config)) or {"CPU": 1})


class _Function:
    def __init__(
        self, name: str, function: Callable[..., Any], parameters: _Parameters, request: Any
    ) -> None:
        self.__name__ = name
        self._function = function
        self._parameters = parameters
        self.default_resource_request = request

    def __call__(self, config: dict[str, Any], **more: Any) -> Any:
        return self._function(config, **{**self._parameters.fetch(), **more})


class _Parameters:
    """Keyword arguments that travel as one ref, while the runtime in which they were put lasts.

    The process that made them keeps the values, so that they also serve before and after that.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values: Any = values  # In a copy of this object, it may be the ref.
        self._stored: Any = values
        self._owner = _current_owner() if values else None
        if self._owner:
            self._stored = localray.put(values)

    def fetch(self) -> dict[str, Any]:
        return {name: _fetched(value) for name, value in _fetched(self._values).items()}

    def __getstate__(self) -> dict[str, Any]:
        values = self._stored if self._owner == _current_owner() else self._values
        return {"_values": values, "_stored": values, "_owner": None}


def _current_owner() -> str | None:
    """It changes with each `init`."""
    return localray.get_runtime_context().get_worker_id() if localray.is_initialized() else None


def _fetched(value: Any) -> Any:
    return localray.get(value) if isinstance(value, localray.ObjectRef) else value
