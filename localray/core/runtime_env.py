"""Runtime environments. Inside the runtime one is canonical JSON, so that it can be a key."""

import json
import os
from collections.abc import Mapping
from typing import Any

from localray.core import system
from localray.core.text import suggestion

EMPTY = "{}"

PLUGINS = "RAY_RUNTIME_ENV_PLUGINS"
HOOK = "worker_process_setup_hook"
PICKLED = "pickled:"  # Starts a hook that is a function, as opposed to a function's name.

DEFAULT_CONFIG: dict[str, Any] = {
    "setup_timeout_seconds": 600,
    "eager_install": True,
    "log_files": [],
}

_FIELDS = ("config", "env_vars", HOOK)
_UNSUPPORTED = (
    "conda",
    "container",
    "excludes",
    "image_uri",
    "pip",
    "py_executable",
    "py_modules",
    "uv",
    "working_dir",
)


def check(name: str, env: object) -> None:
    if not isinstance(env, Mapping):
        raise TypeError(f"{name} must be a dict such as {{'env_vars': {{...}}}}, but got {env!r}.")
    for field, value in env.items():
        if field in _UNSUPPORTED:
            raise ValueError(
                f"localray does not support {name}[{field!r}]. Workers run in the driver's "
                "interpreter, directory and import path: prepare those instead."
            )
        if field not in _FIELDS:
            _check_plugin_field(name, field, value)
    hook = env.get(HOOK)
    if not (hook is None or callable(hook) or (isinstance(hook, str) and "." in hook)):
        raise TypeError(f"{name}[{HOOK!r}] must be a function or 'module.name', but got {hook!r}.")
    check_config(env.get("config") or {})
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


def check_config(config: object) -> None:
    if not isinstance(config, Mapping):
        raise TypeError(f"A runtime environment's config must be a dict, but got {config!r}.")
    for key in config:
        if key not in DEFAULT_CONFIG:
            raise ValueError(f"config has no field {key!r}. {suggestion(str(key), DEFAULT_CONFIG)}")
    timeout = config.get("setup_timeout_seconds", -1)
    if not isinstance(timeout, int):
        raise TypeError(f"setup_timeout_seconds must be an int, but got {timeout!r}.")
    if timeout <= 0 and timeout != -1:
        raise ValueError(f"setup_timeout_seconds must be positive or -1, but got {timeout}.")


def _check_plugin_field(name: str, field: object, value: object) -> None:
    if not os.environ.get(PLUGINS):
        raise ValueError(
            f"{name} has no field {field!r}. {suggestion(str(field), _FIELDS)} If it is a "
            f"plugin's, set {PLUGINS} for this process too."
        )
    try:
        json.dumps({field: value})
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}[{field!r}] must be JSON data: {error}.") from None


def inherit(parent: str, child: Mapping[str, Any] | None) -> str:
    """The child's fields replace the parent's, but variables are merged."""
    if not child:
        return parent
    merged = parse(parent)
    variables = {**merged.get("env_vars", {}), **(child.get("env_vars") or {})}
    merged.update(child, env_vars=variables)
    if not variables:
        del merged["env_vars"]
    if callable(hook := merged.get(HOOK)):
        import cloudpickle

        merged[HOOK] = PICKLED + cloudpickle.dumps(hook).hex()
    return json.dumps(merged, sort_keys=True)


def parse(env: str) -> dict[str, Any]:
    return {} if env == EMPTY else dict(json.loads(env))


def plugin_fields(env: str) -> list[str]:
    return [field for field in parse(env) if field not in _FIELDS]


def setup_timeout(env: str) -> float:
    seconds: int = {**DEFAULT_CONFIG, **(parse(env).get("config") or {})}["setup_timeout_seconds"]
    return float("inf") if seconds == -1 else seconds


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


def allows_preloading(env: str) -> bool:
    """Whether its workers are sure to be forked, and have no hook that must precede imports."""
    fields = parse(env)
    is_plain = not plugin_fields(env) and not needs_new_interpreter(fields.get("env_vars", {}))
    return is_plain and not fields.get(HOOK) and system.CAN_FORK_WORKERS
