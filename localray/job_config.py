"""The settings of a job as one object, for `init(job_config=...)`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from localray.core.text import check_name, check_text
from localray.shipping import runtime_env as envs

__all__ = ["JobConfig"]

_LIFETIMES = ("detached", "non_detached")


class JobConfig:
    """`init`'s own `namespace` and `runtime_env` replace these. `metadata` has no effect.

    Workers look for modules in the directories of `code_search_path` first.
    """

    def __init__(
        self,
        jvm_options: list[str] | None = None,
        code_search_path: list[str] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        _client_job: bool = False,
        metadata: Mapping[str, str] | None = None,
        ray_namespace: str | None = None,
        default_actor_lifetime: str = "non_detached",
        _disable_job_level_lineage_reconstruction: bool = False,
        _py_driver_sys_path: list[str] | None = None,
    ) -> None:
        if jvm_options:
            raise ValueError(
                "localray does not support jvm_options, which are for Java. Leave them out, or set "
                "LOCALRAY_ENGINE=ray to use Ray."
            )
        self.jvm_options: list[str] = []
        self.code_search_path = _directories("code_search_path", code_search_path)
        self._py_driver_sys_path = _directories("_py_driver_sys_path", _py_driver_sys_path)
        self.py_logging_config: Any = None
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

    def set_py_logging_config(self, logging_config: Any = None) -> None:
        """A `LoggingConfig`, for when `init` is given none."""
        self.py_logging_config = logging_config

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


def _directories(name: str, paths: object) -> list[str]:
    paths = [] if paths is None else paths
    if isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths):
        return [os.path.abspath(path) for path in paths]
    raise TypeError(f"{name} must be a list of directories, but got {paths!r}.")
