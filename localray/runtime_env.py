"""Runtime environments as objects. A plain dict serves wherever one of these does."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from localray.core.lazy import lazy_attribute
from localray.shipping import env_fields
from localray.shipping import runtime_env as envs

if TYPE_CHECKING:
    from localray.node.plugins import RuntimeEnvContext, RuntimeEnvPlugin
else:

    def __getattr__(name):
        sources = {"localray.node.plugins": "RuntimeEnvContext RuntimeEnvPlugin"}
        return lazy_attribute(__name__, name, sources, "")


__all__ = ["RuntimeEnv", "RuntimeEnvConfig", "RuntimeEnvContext", "RuntimeEnvPlugin"]

_DROPPED_IF_EMPTY = {"env_vars": dict, "excludes": list, "preload_modules": list}

_Path = str | os.PathLike[str]
_Requirements = Sequence[str] | dict[str, Any] | _Path


class RuntimeEnvConfig(dict[str, Any]):
    """How an environment is built. Only `setup_timeout_seconds` has an effect."""

    known_fields: ClassVar[frozenset[str]] = frozenset(envs.DEFAULT_CONFIG)

    def __init__(
        self,
        setup_timeout_seconds: int = 600,
        eager_install: bool = True,
        log_files: list[str] | None = None,
    ) -> None:
        super().__init__(
            setup_timeout_seconds=setup_timeout_seconds,
            eager_install=eager_install,
            log_files=log_files or [],
        )
        envs.check_config(self)

    @classmethod
    def default_config(cls) -> RuntimeEnvConfig:
        """A config in which every field has its default."""
        return cls()

    @staticmethod
    def parse_and_validate_runtime_env_config(config: dict[str, Any]) -> RuntimeEnvConfig:
        """Check a dict of these fields, and give those that it lacks their defaults."""
        envs.check_config(config)
        return RuntimeEnvConfig(**config)

    def to_dict(self) -> dict[str, Any]:
        """A deep copy, as a plain dict."""
        return copy.deepcopy(dict(self))


class RuntimeEnv(dict[str, Any]):
    """The environment of a job, a task or an actor. Other keywords are the fields of plugins."""

    known_fields: ClassVar[frozenset[str]] = envs.KNOWN_FIELDS
    extensions_fields: ClassVar[frozenset[str]] = frozenset(envs.EXTENSIONS)

    _dropped: frozenset[str] = frozenset()  # The fields that were given empty.

    def __init__(
        self,
        *,
        working_dir: _Path | None = None,
        py_modules: Sequence[_Path | ModuleType] | None = None,
        excludes: Sequence[str] | None = None,
        pip: _Requirements | None = None,
        uv: _Requirements | None = None,
        py_executable: str | None = None,
        env_vars: dict[str, str] | None = None,
        worker_process_setup_hook: Callable[[], object] | str | None = None,
        config: dict[str, Any] | None = None,
        preload_modules: Sequence[str] | None = None,
        _validate: bool = True,
        **fields: Any,
    ) -> None:
        fields |= {"env_vars": env_vars, envs.HOOK: worker_process_setup_hook, "config": config}
        fields |= {"working_dir": working_dir, "py_modules": py_modules, "excludes": excludes}
        fields |= {"pip": pip, "uv": uv, "py_executable": py_executable}
        fields |= {"preload_modules": preload_modules}
        given = {name: value for name, value in fields.items() if value is not None}
        super().__init__(self._without_empty(_checked(given)) if _validate else given)

    def __setitem__(self, name: str, value: Any) -> None:
        if hasattr(type(value), "__dataclass_fields__"):
            import dataclasses

            value = dataclasses.asdict(value)
        checked = _checked({} if value is None else {name: value})
        self.pop(name, None)
        self.update(self._without_empty(checked))

    def __missing__(self, name: str) -> Any:
        """As in Ray an empty field is dropped, but a program may go on to fill it in place."""
        if name not in self._dropped:
            raise KeyError(name)
        return self.setdefault(name, _DROPPED_IF_EMPTY[name]())

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would check each field again, in a process that may know no plugins.
        return type(self), (), dict(self)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.update(fields)

    def get(self, name: str, default: Any = None, data_class: type | None = None) -> Any:
        """A field's value, or `default`. `data_class` undoes `set` with a dataclass."""
        if name not in self:
            return default
        return self[name] if data_class is None else _as_dataclass(data_class, self[name])

    def get_extension(self, key: str) -> str | None:
        """The value of one of `extensions_fields`, which have no effect."""
        if key not in self.extensions_fields:
            raise ValueError(f"Extension key must be one of {envs.EXTENSIONS}, but got {key!r}.")
        return self._text(key)

    def has_working_dir(self) -> bool:
        return "working_dir" in self

    def working_dir(self) -> str:
        """In a running job's environment, a URI that its tasks and actors can be given."""
        return str(self.get("working_dir", ""))

    def working_dir_uri(self) -> str | None:
        """As `working_dir`, but None if there is none."""
        return self._text("working_dir")

    def py_modules(self) -> list[str]:
        """In a running job's environment, URIs that its tasks and actors can be given."""
        return list(self.get("py_modules", ()))

    def py_modules_uris(self) -> list[str]:
        """The same as `py_modules`."""
        return self.py_modules()

    def py_executable(self) -> str | None:
        """The command that starts a worker's Python, or None for the node's own."""
        return self._text("py_executable")

    def has_pip(self) -> bool:
        return "pip" in self

    def pip_config(self) -> dict[str, Any]:
        """The `pip` field in its dict form, however it was given. Empty if there is none."""
        return dict(env_fields.normalize("RuntimeEnv", self).get("pip", {}))

    def has_uv(self) -> bool:
        return "uv" in self

    def uv_config(self) -> dict[str, Any]:
        """The `uv` field in its dict form, however it was given. Empty if there is none."""
        return dict(env_fields.normalize("RuntimeEnv", self).get("uv", {}))

    def pip_uri(self) -> str | None:
        """A name that is the same for equal `pip` fields, or None if there is none."""
        return _uri("pip", self.pip_config())

    def uv_uri(self) -> str | None:
        """A name that is the same for equal `uv` fields, or None if there is none."""
        return _uri("uv", self.uv_config())

    def virtualenv_name(self) -> str | None:
        """The `pip` field if it is still text, as it is only with `_validate=False`."""
        return self._text("pip")

    def preload_modules(self) -> list[str]:
        """The modules that its workers are forked with, as far as they are safe to fork."""
        return list(self.get("preload_modules", ()))

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))

    def plugins(self) -> list[tuple[str, Any]]:
        """The name and value of each field that belongs to a plugin."""
        return [(name, self[name]) for name in envs.plugin_fields(self.serialize())]

    def plugin_uris(self) -> list[str]:
        """Always empty, as in Ray."""
        return []

    def has_conda(self) -> bool:
        """False, since localray refuses that field. Libraries ask before they add to `pip`."""
        return bool(self.get("conda"))

    def has_py_container(self) -> bool:
        """False, since localray refuses that field."""
        return bool(self.get("container"))

    def java_jars(self) -> list[str]:
        """Empty, since localray refuses that field."""
        return list(self.get("java_jars", ()))

    def _refused(self) -> None:
        """None, since localray refuses the field that this describes."""

    conda_config = conda_env_name = conda_uri = image_uri = nsight = rocprof_sys = _refused
    py_container_image = py_container_run_options = py_container_worker_path = _refused

    def set(self, name: str, value: Any) -> None:
        """The same as `env[name] = value`: check the value, and set it. A dataclass is a dict."""
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        """A deep copy, as a plain dict."""
        # A hook is a function or an object of the user's, which may be impossible to copy.
        hook = {envs.HOOK: self[envs.HOOK]} if envs.HOOK in self else {}
        fields = copy.deepcopy({name: self[name] for name in self if name not in hook}) | hook
        return fields | ({"config": dict(fields["config"])} if fields.get("config") else {})

    def serialize(self) -> str:
        """The environment as JSON text."""
        return envs.inherit(envs.EMPTY, self)

    @classmethod
    def deserialize(cls, serialized_runtime_env: str) -> RuntimeEnv:
        """The environment whose `serialize` gave this text."""
        env = cls()
        # Plugins' fields were checked where it was made.
        env.update(env_fields.normalize("RuntimeEnv", json.loads(serialized_runtime_env)))
        return env

    def _without_empty(self, fields: dict[str, Any]) -> dict[str, Any]:
        empty = {name for name in fields.keys() & _DROPPED_IF_EMPTY if not fields[name]}
        self._dropped |= empty
        return {name: value for name, value in fields.items() if name not in empty}

    def _text(self, name: str) -> str | None:
        value = self.get(name)
        return value if isinstance(value, str) else None


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    envs.check("RuntimeEnv", fields)
    fields = env_fields.normalize("RuntimeEnv", fields)
    if "config" in fields:
        fields["config"] = RuntimeEnvConfig(**fields["config"] or {})
    return fields


def _as_dataclass(data_class: type, value: object) -> object:
    import msgspec

    return msgspec.convert(value, data_class)


def _uri(installer: str, config: dict[str, Any]) -> str | None:
    import hashlib

    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    return f"{installer}://{digest}" if config else None
