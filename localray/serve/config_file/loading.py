"""Imports an application, and describes one for `serve build`."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import importlib
import inspect
import os
import site
import sys
import sysconfig
import traceback
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from localray.core import hints
from localray.core.text import suggestion
from localray.serve.building import deployments_of
from localray.serve.config_file.fields import ConfigError
from localray.serve.deployment import Application, Deployment


def load(import_path: str, args: Mapping[str, Any]) -> Application:
    """`import_path` names an application, or a function that makes one from `args`."""
    found = _find(import_path)
    if isinstance(found, Deployment):
        raise ConfigError(
            f"{import_path} is a deployment. Name a variable that holds the result of its .bind()."
        )
    if isinstance(found, Application):
        if args:
            raise ConfigError(
                f"Arguments can only be passed to a function that builds an application, but "
                f"{import_path} is built already."
            )
        return found
    made = _call_builder(import_path, found, args) if inspect.isroutine(found) else found
    if not isinstance(made, Application):
        raise ConfigError(
            f"{import_path} gives a {type(made).__name__}, and not an application. Make one with "
            "MyDeployment.bind()."
        )
    return made


def split(import_path: str) -> tuple[str, str]:
    module, _, attribute = import_path.rpartition(":" if ":" in import_path else ".")
    return module, attribute


def _find(import_path: str) -> object:
    name, attribute = split(import_path)
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no module {error.name!r} for the import_path {import_path}. Run the "
                "command in its directory, or name that with --app-dir."
            ) from None
        raise _users_error(f"Importing {name}", error) from None
    if not hasattr(module, attribute):
        apps = [key for key, value in vars(module).items() if isinstance(value, Application)]
        hint = suggestion(attribute, apps) if apps else "It has no application at all."
        raise ConfigError(f"The module {name} has no {attribute!r}. {hint}")
    return getattr(module, attribute)


def _call_builder(import_path: str, builder: Callable[..., Any], args: Mapping[str, Any]) -> Any:
    if len(parameters := hints.signature(builder).parameters) != 1:
        raise ConfigError(f"{import_path} must take exactly one parameter, for its arguments.")
    wanted = None
    with suppress(NameError):  # The annotation may be for type checkers only.
        wanted = typing.get_type_hints(builder).get(next(iter(parameters)))
    try:
        # A pydantic model as the annotation checks and converts the arguments.
        return builder(getattr(wanted, "model_validate", dict)(args))
    except Exception as error:
        raise _users_error(f"Calling {import_path}", error) from None


def _users_error(action: str, error: BaseException) -> ConfigError:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if frame.filename not in (__file__, importlib.__file__)
        and not frame.filename.startswith("<frozen importlib")
    ]
    return ConfigError(f"{action} failed.\n{''.join(report.format()).rstrip()}")


def source_digest(import_path: str) -> str:
    """Hash the application's module, and every other imported module that is not installed."""
    own = sys.modules[split(import_path)[0]]
    libraries = (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[2]),
    )
    installed = tuple(path + os.sep for path in libraries)
    digest = hashlib.sha256()
    for name, module in sorted(sys.modules.copy().items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and (module is own or not file.startswith(installed)):
            with suppress(OSError):
                digest.update(name.encode() + Path(file).read_bytes())
    return digest.hexdigest()


def describe(application: Application) -> list[dict[str, Any]]:
    """The `deployments` of a file's entry, with the options that the code gives."""
    described = []
    for name, deployment in deployments_of(application).items():
        config = deployment.config
        given = [field.name for field in dataclasses.fields(config) if field.name in config.given]
        described.append({"name": name} | {key: _option(getattr(config, key)) for key in given})
    return described


def _option(value: Any) -> Any:
    """A nested group of settings shows only those that differ from their defaults."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        defaults = vars(type(value)())
        return {key: _option(item) for key, item in vars(value).items() if item != defaults[key]}
    return f"{value.__module__}:{value.__qualname__}" if callable(value) else plain(value)


def plain(value: Any) -> Any:
    """Convert a value to the types that YAML can hold."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.value if isinstance(value, enum.Enum) else value
