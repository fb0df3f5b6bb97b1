"""Runtime environments as objects. A plain dict serves wherever one of these does."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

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

_Path = str | os.PathLike[str]
_Requirements = Sequence[str] | dict[str, Any] | _Path


class RuntimeEnvConfig(dict[str, Any]):
    """How an environment is built. Only `setup_timeout_seconds` has an effect."""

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

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


class RuntimeEnv(dict[str, Any]):
    """The environment of a job, a task or an actor. Other keywords are the fields of plugins."""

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
        **fields: Any,
    ) -> None:
        fields |= {"env_vars": env_vars, envs.HOOK: worker_process_setup_hook, "config": config}
        fields |= {"working_dir": working_dir, "py_modules": py_modules, "excludes": excludes}
        fields |= {"pip": pip, "uv": uv, "py_executable": py_executable}
        given = {name: value for name, value in fields.items() if value is not None}
        envs.check("RuntimeEnv", given)
        super().__init__(env_fields.normalize("RuntimeEnv", given))

    def has_working_dir(self) -> bool:
        return "working_dir" in self

    def working_dir(self) -> str:
        """In a running job's environment, a URI that its tasks and actors can be given."""
        return str(self.get("working_dir", ""))

    def working_dir_uri(self) -> str | None:
        """As `working_dir`, but None if there is none."""
        return self.get("working_dir")

    def py_modules(self) -> list[str]:
        """In a running job's environment, URIs that its tasks and actors can be given."""
        return list(self.get("py_modules", ()))

    def py_modules_uris(self) -> list[str]:
        """The same as `py_modules`."""
        return self.py_modules()

    def py_executable(self) -> str | None:
        """The command that starts a worker's Python, or None for the node's own."""
        return self.get("py_executable")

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

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))

    def plugins(self) -> list[tuple[str, Any]]:
        """The name and value of each field that belongs to a plugin."""
        return [(name, self[name]) for name in envs.plugin_fields(self.serialize())]

    def set(self, name: str, value: Any) -> None:
        """Check a field's value, and then set it."""
        envs.check("RuntimeEnv", {name: value})
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def serialize(self) -> str:
        """The environment as JSON text."""
        return envs.inherit(envs.EMPTY, self)

    @classmethod
    def deserialize(cls, serialized_runtime_env: str) -> RuntimeEnv:
        """The environment whose `serialize` gave this text."""
        env = cls()
        env.update(json.loads(serialized_runtime_env))  # It was checked where it was made.
        return env
