"""Runtime environments. Inside the runtime one is canonical JSON, so that it can be a key."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from localray.core import system
from localray.core.text import suggestion
from localray.shipping import env_fields
from localray.shipping.preloading import FORK_SAFE

EMPTY = "{}"

PLUGINS = "RAY_RUNTIME_ENV_PLUGINS"
HOOK = "worker_process_setup_hook"
PICKLED = "pickled:"  # Starts a hook that is a function, as opposed to a function's name.

DEFAULT_CONFIG: dict[str, Any] = {
    "setup_timeout_seconds": 600,
    "eager_install": True,
    "log_files": [],
}

# From a starting worker to its later self, which may be another interpreter.
PACKAGE_PATH = "LOCALRAY_PACKAGE_PATH"
IS_GUEST = "LOCALRAY_GUEST_PYTHON"  # The interpreter is not the node's.

EXTENSIONS = ("_inject_current_ray", "_ray_commit", "_ray_release")  # Ray's own, of no effect.
_FIELDS = ("config", "env_vars", HOOK, *env_fields.READERS, *EXTENSIONS)

# Ray's other fields, and what serves in place of each.
_UNSUPPORTED = {
    **dict.fromkeys(["conda", "container", "image_uri"], "Use 'pip', 'uv' or 'py_executable'"),
    **dict.fromkeys(["_nsight", "_rocprof_sys"], "Put the profiler in 'py_executable'"),
    "java_jars": "Leave it out",
}
KNOWN_FIELDS = frozenset({*_FIELDS, *_UNSUPPORTED})


def check(name: str, env: object) -> None:
    if not isinstance(env, Mapping):
        raise TypeError(f"{name} must be a dict such as {{'env_vars': {{...}}}}, but got {env!r}.")
    for field, value in env.items():
        # Ray takes the names of its profilers with and without the underscore.
        remedy = _UNSUPPORTED.get(field) or _UNSUPPORTED.get(f"_{field}")
        if remedy and value:
            raise ValueError(
                f"localray does not support {name}[{field!r}]. {remedy}, or run this program on "
                "Ray itself: set LOCALRAY_ENGINE=ray."
            )
        if field not in KNOWN_FIELDS:
            _check_plugin_field(name, field, value)
    env_fields.normalize(name, env)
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
    merged, child = parse(parent), env_fields.normalize("runtime_env", child)
    if child.keys() & env_fields.INSTALLERS:
        merged = {field: merged[field] for field in merged.keys() - env_fields.INSTALLERS}
    variables = {**merged.get("env_vars", {}), **(child.get("env_vars") or {})}
    merged.update(env_fields.to_json(child), env_vars=variables)
    merged = {field: value for field, value in merged.items() if field not in _UNSUPPORTED}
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


def sources(env: str) -> list[str]:
    """The paths or URIs of `py_modules` and `working_dir`."""
    fields = parse(env)
    return [*fields.get("py_modules", ()), *filter(None, [fields.get("working_dir")])]


def shipped(env: str) -> list[str]:
    """The URIs of the packages that control must keep for it."""
    return [uri for uri in sources(env) if uri.startswith(env_fields.SHIPPED)]


def needs_building(env: str) -> bool:
    """Whether a node must do more for this environment than set variables."""
    needless = {"config", "env_vars", "excludes", "preload_modules", HOOK, *EXTENSIONS}
    return bool(parse(env).keys() - needless)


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
    is_ruled_out = any(map(fields.get, (HOOK, "py_executable", *env_fields.INSTALLERS)))
    return is_plain and not is_ruled_out and system.CAN_FORK_WORKERS


def named_preloads(env: str) -> list[str]:
    """Those of `preload_modules` that a template may import."""
    named = parse(env).get("preload_modules", ())
    return [name for name in dict.fromkeys(named) if name.partition(".")[0] in FORK_SAFE]


def site_packages(virtual_environment: str) -> str:
    import sysconfig

    roots = {"base": virtual_environment, "platbase": virtual_environment}
    return sysconfig.get_path("purelib", "posix_prefix", roots)


def set_import_path(env: str, job_path: list[str]) -> None:
    """In a new worker: its environment's packages, then its PYTHONPATH, then the job's path."""
    packages = json.loads(os.environ.pop(PACKAGE_PATH)) if PACKAGE_PATH in os.environ else []
    extra = filter(None, variables(env).get("PYTHONPATH", "").split(os.pathsep))
    if os.environ.pop(IS_GUEST, None):
        # Its libraries go before the driver's, which begin with an entry such as python312.zip.
        start = "/python{}{}".format(*sys.version_info)
        is_library = [start in entry and entry.endswith(".zip") for entry in job_path]
        cut = [*is_library, True].index(True)
        job_path = list(dict.fromkeys([*job_path[:cut], *sys.path, *job_path[cut:]]))
    sys.path[:] = [*packages, *extra, *job_path]
    if packages:  # For the programs that tasks run.
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join([*packages, *inherited])
