"""Trainables by name. The names belong to this process: other drivers never see them."""

from __future__ import annotations

from typing import Any

from localray.tune.errors import TuneError
from localray.tune.trainable.base import Trainable

_registered: dict[str, Any] = {}


def register_trainable(name: str, trainable: Any, warn: bool = True) -> None:
    """Let `name` stand for a function or a Trainable subclass. `warn` has no effect."""
    _check(trainable)
    _registered[name] = trainable


def look_up(trainable: Any) -> tuple[str, Any]:
    """The name and the code of a trainable that is given as either."""
    if not isinstance(trainable, str):
        _check(trainable)
        return name_of(trainable), trainable
    if trainable not in _registered:
        raise TuneError(
            f"Unknown trainable: {trainable!r}. Pass the function or class itself, or call "
            f"register_trainable() first. Registered: {sorted(_registered)}."
        )
    return trainable, _registered[trainable]


def saves_checkpoints(trainable: Any) -> bool:
    """Whether it is a class that can be asked for a checkpoint."""
    method = getattr(look_up(trainable)[1], "save_checkpoint", Trainable.save_checkpoint)
    return method is not Trainable.save_checkpoint


def name_of(trainable: Any) -> str:
    inner = getattr(trainable, "func", trainable)  # Of a functools.partial.
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def _check(trainable: Any) -> None:
    import inspect

    if isinstance(trainable, type):
        if issubclass(trainable, Trainable):
            return
    elif callable(trainable) and not hasattr(trainable, "remote"):
        if inspect.iscoroutinefunction(trainable):
            raise TypeError(f"{name_of(trainable)} is async. Wrap it in a call of asyncio.run().")
        return
    raise TypeError(
        "A trainable must be a plain function of a config or a subclass of tune.Trainable, but "
        f"got {trainable!r}."
    )
