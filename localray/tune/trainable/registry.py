"""Trainables by name. The names belong to this process: other drivers never see them."""

from __future__ import annotations

import io
import os
from typing import Any

import localray
from localray.training.errors import TuneError
from localray.tune.errors import SpecificationError
from localray.tune.trainable.base import Trainable

_registered: dict[str, Any] = {}


def register_trainable(name: str, trainable: Any, warn: bool = True) -> None:
    """Let `name` stand for a function or a Trainable subclass. `warn` has no effect."""
    _check(trainable)
    _registered[name] = trainable


def register_env(name: str, env_creator: Any) -> None:
    """Has no effect, because only RLlib looks environments up."""
    if not callable(env_creator):
        raise TypeError(f"env_creator must be callable, but got {env_creator!r}.")


def get_trainable_cls(trainable_name: str) -> Any:
    """The function or class that is registered under this name."""
    return look_up(trainable_name)[1]


def check_sendable(trainable: Any) -> None:
    """Raise if a trial's process could not be given the trainable. This starts no runtime."""
    name, code = look_up(trainable)
    findings = io.StringIO()
    is_picklable = localray.util.inspect_serializability(code, name, 12, findings)[0]
    if not (is_picklable or _may_go_unpickled(code)):
        raise TypeError(
            f"The trainable {name} cannot be sent to a trial, as it is not serializable: "
            f"{'; '.join(map(str.strip, findings.getvalue().splitlines()[1:]))}. Create that "
            "object inside the trainable."
        )


def _may_go_unpickled(code: Any) -> bool:
    """In local mode a function is passed as it is. Only a runtime can tell for certain."""
    if not localray.is_initialized():
        return os.environ.get("LOCALRAY_LOCAL_MODE") == "1"
    try:
        localray.put(code)
    except TypeError:
        return False
    return True


def check_takes_config(trainable: Any) -> None:
    """Raise if every trial would fail, because the function needs more or less than a config."""
    import inspect

    name, code = look_up(trainable)
    if isinstance(code, type):
        return
    try:
        inspect.signature(code, follow_wrapped=False).bind({})
    except ValueError:
        return  # A function of a C extension may have no signature.
    except TypeError as error:
        raise SpecificationError(
            f"{name} must take a single 'config' positional parameter ({error}). Pass anything "
            "else with tune.with_parameters()."
        ) from None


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
    raise SpecificationError(
        "A trainable must be a plain function of a config or a subclass of tune.Trainable, but "
        f"got {trainable!r}."
    )
