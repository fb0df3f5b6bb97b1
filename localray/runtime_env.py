"""Runtime environments as objects. A plain dict serves wherever one of these does."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from localray.core import runtime_env as envs
from localray.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from localray.cluster.node.plugins import RuntimeEnvContext, RuntimeEnvPlugin
else:

    def __getattr__(name):
        sources = {"localray.cluster.node.plugins": "RuntimeEnvContext RuntimeEnvPlugin"}
        return lazy_attribute(__name__, name, sources, "")


__all__ = ["RuntimeEnv", "RuntimeEnvConfig", "RuntimeEnvContext", "RuntimeEnvPlugin"]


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
        env_vars: dict[str, str] | None = None,
        worker_process_setup_hook: Callable[[], object] | str | None = None,
        config: dict[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        fields |= {"env_vars": env_vars, envs.HOOK: worker_process_setup_hook, "config": config}
        super().__init__({name: value for name, value in fields.items() if value is not None})
        envs.check("RuntimeEnv", self)

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))

    def plugins(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in envs.plugin_fields(self.serialize())]

    def set(self, name: str, value: Any) -> None:
        envs.check("RuntimeEnv", {name: value})
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def serialize(self) -> str:
        return envs.inherit(envs.EMPTY, self)

    @classmethod
    def deserialize(cls, serialized_runtime_env: str) -> RuntimeEnv:
        env = cls()
        env.update(json.loads(serialized_runtime_env))  # It was checked where it was made.
        return env
