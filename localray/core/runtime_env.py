"""Runtime environments. Inside the runtime one is canonical JSON, so that it can be a key."""

import json
import os
from collections.abc import Mapping
from typing import Any

from localray.core.text import suggestion

EMPTY = "{}"

_FIELDS = ("env_vars",)
_UNSUPPORTED = (
    "conda",
    "config",
    "container",
    "excludes",
    "image_uri",
    "pip",
    "py_executable",
    "py_modules",
    "uv",
    "worker_process_setup_hook",
    "working_dir",
)


def check(name: str, env: object) -> None:
    if not isinstance(env, Mapping):
        raise TypeError(f"{name} must be a dict such as {{'env_vars': {{...}}}}, but got {env!r}.")
    for field in env:
        if field in _UNSUPPORTED:
            raise ValueError(
                f"localray does not support {name}[{field!r}]. Workers run in the driver's "
                "interpreter, directory and import path: prepare those instead."
            )
        if field not in _FIELDS:
            raise ValueError(f"{name} has no field {field!r}. {suggestion(str(field), _FIELDS)}")
    variables = env.get("env_vars") or {}
    if not isinstance(variables, dict):
        raise TypeError(f"{name}['env_vars'] must be of type Dict[str, str], not {variables!r}.")
    for key, value in variables.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(
                f"{name}['env_vars'] must be of type Dict[str, str], but has {key!r}: {value!r}. "
                "Convert both with str()."
            )
        if not key or "=" in key or "\0" in key + value:
            raise ValueError(
                f"{name}['env_vars'] has {key!r}: {value!r}, which no process can set."
            )


def inherit(parent: str, child: Mapping[str, Any] | None) -> str:
    """The child's fields replace the parent's, but variables are merged."""
    if not child:
        return parent
    merged = parse(parent)
    variables = {**merged.get("env_vars", {}), **(child.get("env_vars") or {})}
    merged.update(child, env_vars=variables)
    if not variables:
        del merged["env_vars"]
    return json.dumps(merged, sort_keys=True)


def parse(env: str) -> dict[str, Any]:
    return {} if env == EMPTY else dict(json.loads(env))


def variables(env: str) -> dict[str, str]:
    """The variables to set, with each `${NAME}` replaced by its value in this process."""
    import re

    return {
        name: re.sub(r"\$\{\w+\}", "", os.path.expandvars(value)) if "$" in value else value
        for name, value in parse(env).get("env_vars", {}).items()
    }


def needs_new_interpreter(names: Mapping[str, str]) -> bool:
    """Whether any of these variables is read only when a process starts."""
    return any(name.startswith(("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_")) for name in names)
