"""What a driver takes over from the submitted job whose entrypoint has started it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # The job's runtime environment and metadata, as in Ray.
MARK = "LOCALRAY_JOB"  # Differs for each submission. Every process of its entrypoint inherits it.

_OVERRIDE = "RAY_OVERRIDE_JOB_RUNTIME_ENV"


class Inheritance(NamedTuple):
    runtime_env: Mapping[str, Any] | None
    mark: str = ""
    secrets: dict[str, str] | None = None


def inherit(runtime_env: Mapping[str, Any] | None) -> Inheritance:
    """`runtime_env` is the one that `init` was given."""
    if not (os.environ.get(MARK) and os.environ.get(CONFIG)):
        return Inheritance(runtime_env)
    import json

    config = json.loads(os.environ[CONFIG])
    secrets = {name: os.environ[name] for name in config["secrets"] if name in os.environ}
    return Inheritance(_merge(config["runtime_env"], runtime_env or {}), os.environ[MARK], secrets)


def _merge(of_job: dict[str, Any], of_driver: Mapping[str, Any]) -> dict[str, Any]:
    fields = {field: value for field, value in of_driver.items() if value is not None}
    job_variables, variables = of_job.pop("env_vars", {}), fields.pop("env_vars", {})
    clashes = [
        name
        for first, second in ((of_job, fields), (job_variables, variables))
        for name in first
        if name in second and first[name] != second[name]
    ]
    if clashes and os.environ.get(_OVERRIDE) != "1":
        raise ValueError(
            "Failed to merge the Job's runtime env with the one given to init(): both set "
            f"{', '.join(map(repr, clashes))}. Leave that out of one, or set {_OVERRIDE}=1 to let "
            "init() decide."
        )
    return {**of_job, **fields, "env_vars": {**job_variables, **variables}}
