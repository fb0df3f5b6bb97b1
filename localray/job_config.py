"""The settings of a job as one object, for `init(job_config=...)`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from localray.core.text import check_name, check_text
from localray.shipping import runtime_env as envs

__all__ = ["JobConfig"]

_LIFETIMES = ("detached", "non_detached")


class JobConfig:
    """`init`'s own `namespace` and `runtime_env` replace these. `metadata` has no effect."""

    def __init__(
        self,
        jvm_options: list[str] | None = None,
        code_search_path: list[str] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
        ray_namespace: str | None = None,
        default_actor_lifetime: str = "non_detached",
    ) -> None:
        if jvm_options or code_search_path:
            raise ValueError(
                "localray does not support jvm_options and code_search_path, which are for Java "
                "and C++. Ship Python code with py_modules, or set LOCALRAY_ENGINE=ray to use Ray."
            )
        if not isinstance(metadata, Mapping | None):
            raise TypeError(f"metadata must be a dict of strings, but got {metadata!r}.")
        self.metadata: dict[str, str] = {}
        for key, value in (metadata or {}).items():
            self.set_metadata(key, value)
        self.ray_namespace: str | None = None
        if ray_namespace is not None:
            self.set_ray_namespace(ray_namespace)
        self.set_runtime_env(runtime_env)
        self.set_default_actor_lifetime(default_actor_lifetime)

    def set_metadata(self, key: str, value: str) -> None:
        check_text("A key of metadata", key)
        check_text(f"metadata[{key!r}]", value)
        self.metadata[key] = value

    def set_runtime_env(
        self, runtime_env: Mapping[str, Any] | None, validate: bool = False
    ) -> None:
        """It is checked whatever `validate` says."""
        if runtime_env is not None:
            envs.check("runtime_env", runtime_env)
        self.runtime_env = dict(runtime_env or {})

    def set_ray_namespace(self, ray_namespace: str) -> None:
        check_name("ray_namespace", ray_namespace)
        self.ray_namespace = ray_namespace

    def set_default_actor_lifetime(self, default_actor_lifetime: str) -> None:
        """For the job's actors that have no `lifetime` option."""
        if default_actor_lifetime not in _LIFETIMES:
            raise ValueError(
                "Default actor lifetime must be one of 'detached', 'non_detached', but got "
                f"{default_actor_lifetime!r}."
            )
        self._actor_lifetime = default_actor_lifetime

    @classmethod
    def from_json(cls, job_config_json: Mapping[str, Any]) -> JobConfig:
        """From a dict of the constructor's arguments. Other keys are passed over."""
        import inspect

        names = inspect.signature(cls).parameters.keys() & job_config_json.keys()
        return cls(**{name: job_config_json[name] for name in names})
