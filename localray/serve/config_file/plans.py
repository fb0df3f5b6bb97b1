"""What a file asks for, checked as far as can be without importing the user's code."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from localray.core.lazy import HAND_OFF
from localray.runtime_env import RuntimeEnv
from localray.serve import checks
from localray.serve.config import HTTPOptions, LoggingConfig, ProxyLocation
from localray.serve.config_file.fields import Field
from localray.serve.deployment import deployment

_TOP = ("applications", "http_options", "logging_config", "proxy_location")
_APPLICATION = ("import_path", "name", "route_prefix", "args", "runtime_env", "deployments")
_HTTP = [field.name for field in dataclasses.fields(HTTPOptions)]
_DEPLOYMENT = list(inspect.signature(deployment).parameters)[1:]

# Ray's fields for what localray lacks, each with a test of whether its value asks for nothing.
_OUTSIDE_AT_TOP: dict[str, Callable[[Any], bool]] = {
    "config_id": lambda _: True,
    "controller_options": lambda value: not value,
    "grpc_options": lambda value: not (isinstance(value, dict) and value.get(_SERVICERS)),
    "target_capacity": lambda value: value in (None, 100),
    "tracing_config": lambda value: not value,
}
_OUTSIDE_IN_APPLICATION: dict[str, Callable[[Any], bool]] = {
    "autoscaling_policy": lambda value: not value,
    "external_scaler_enabled": lambda value: not value,
}
_SERVICERS = "grpc_servicer_functions"

# Ray takes "8000" and 2.0 for numbers, and YAML itself reads 1e9 as text.
_NUMERIC = re.compile(
    r"(num|max|min|target|initial)_\w+|\w+_(s|factor)|port|memory|resources|placement_group_bundles"
)
_SECTIONS = ("autoscaling_config", "ray_actor_options")


@dataclass(frozen=True)
class ApplicationPlan:
    name: str
    route_prefix: str | None
    import_path: str
    args: dict[str, Any]
    runtime_env: dict[str, Any]
    logging_config: dict[str, Any] | None
    overrides: dict[str, dict[str, Any]]  # The options for each deployment that is named.
    entry: dict[str, Any]  # As it was written.
    place: str  # The start of a message about it.


@dataclass(frozen=True)
class Plan:
    applications: list[ApplicationPlan]
    http_options: dict[str, Any]  # Only those that were given.
    proxy_location: str | None


def parse(root: Field) -> Plan:
    if isinstance(root.value, dict):
        if "import_path" in root.value:
            raise root.error("This is one application. Make it an entry of `applications:`.")
        # As in Compose files, these hold what YAML's anchors repeat elsewhere.
        kept = {key: value for key, value in root.value.items() if not str(key).startswith("x-")}
        root = dataclasses.replace(root, value=kept)
    fields = _entries(root, _TOP, _OUTSIDE_AT_TOP)
    if "applications" not in fields or fields["applications"].value is None:
        raise root.error(
            "It lists no `applications`. To remove them all, write `applications: []`."
        )
    logging_config = _logging(fields.get("logging_config"))
    entries = fields["applications"].items()
    applications = [_application(entry, logging_config) for entry in entries]
    _refuse_repeats(entries, "name", [application.name for application in applications])
    _refuse_repeats(entries, "route_prefix", [each.route_prefix for each in applications])
    http_options = _options(fields.get("http_options"), _HTTP, HTTPOptions)
    return Plan(applications, http_options, _proxy_location(fields.get("proxy_location")))


def _application(entry: Field, logging_config: dict[str, Any] | None) -> ApplicationPlan:
    for key, field in entry.entries().items():
        if key in ("host", "port"):
            raise field.error("All applications share it. Move it to `http_options`, at the top.")
    fields = _entries(entry, (*_APPLICATION, "logging_config"), _OUTSIDE_IN_APPLICATION)
    if "import_path" not in fields:
        raise entry.error("It needs an import_path, such as `import_path: my_module:app`.")
    deployments = fields["deployments"].items() if "deployments" in fields else []
    overrides = list(map(_deployment, deployments))
    _refuse_repeats(deployments, "name", [name for name, _ in overrides])
    return ApplicationPlan(
        _name(fields["name"]) if "name" in fields else "default",
        _route_prefix(fields["route_prefix"]) if "route_prefix" in fields else "/",
        _import_path(fields["import_path"]),
        _mapping(fields.get("args")),
        runtime_env(fields.get("runtime_env")),
        _logging(fields.get("logging_config")) or logging_config,
        dict(overrides),
        entry.value,
        entry.place,
    )


def _deployment(entry: Field) -> tuple[str, dict[str, Any]]:
    options = _options(entry, _DEPLOYMENT, lambda **given: deployment(lambda: None, **given))
    if options.get("name") is None:
        raise entry.error("It needs the `name` of one of the application's deployments.")
    return options.pop("name"), options


def _options(
    section: Field | None, known: list[str], check: Callable[..., object]
) -> dict[str, Any]:
    """Serve's own classes judge the values, so a file and a program obey the same rules."""
    if section is None:
        return {}
    fields = section.entries(known)
    options = _with_numbers({key: field.value for key, field in fields.items()})
    try:
        check(**options)
    except (TypeError, ValueError, NotImplementedError) as error:
        # The culprit is the field that is refused in the same way when it stands alone.
        for key, field in fields.items():
            if _refusal(check, {key: options[key]}) == str(error):
                raise field.error(str(error)) from None
        raise section.error(str(error)) from None
    return options


def _refusal(check: Callable[..., object], options: dict[str, Any]) -> str | None:
    try:
        check(**options)
    except (TypeError, ValueError, NotImplementedError) as error:
        return str(error)
    return None


def _with_numbers(options: dict[str, Any]) -> dict[str, Any]:
    converted = dict(options)
    for key, value in options.items():
        if key in _SECTIONS and isinstance(value, dict):
            converted[key] = _with_numbers(value)
        elif _NUMERIC.fullmatch(str(key)):
            converted[key] = _number(value)
    return converted


def _number(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _number(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_number, value))
    if isinstance(value, str | float):
        with suppress(ValueError):
            return int(number) if (number := float(value)).is_integer() else number
    return value


def _entries(
    section: Field, known: tuple[str, ...], outside: dict[str, Callable[[Any], bool]]
) -> dict[str, Field]:
    fields = section.entries((*known, *outside))
    for key, is_idle in outside.items():
        if key in fields and not is_idle(fields[key].value):
            raise fields[key].error(f"This is outside localray. Leave it out. {HAND_OFF}")
    return fields


def _refuse_repeats(entries: list[Field], key: str, values: list[Any]) -> None:
    for index, value in enumerate(values):
        if value is not None and (first := values.index(value)) < index:
            field = entries[index].entries().get(key, entries[index])
            other = entries[first].path
            raise field.error(f"{other} has the {key} {value!r} too. Give each its own.")


def _name(field: Field) -> str:
    name = field.text()
    with field.blamed():
        checks.name("The name", name)
    return name


def _route_prefix(field: Field) -> str | None:
    with field.blamed():
        checks.route_prefix(field.value)
    return None if field.value is None else field.text()


def _import_path(field: Field) -> str:
    if not re.fullmatch(r"[\w.-]*\w[:.]\w+", path := field.text().strip()) or ".py:" in path:
        raise field.error(
            f"{path!r} is not an import path. For the variable `app` in project/main.py, write "
            "project.main:app."
        )
    return path


def _mapping(field: Field | None) -> dict[str, Any]:
    return {key: entry.value for key, entry in field.entries().items()} if field else {}


def runtime_env(field: Field | None) -> dict[str, Any]:
    for key, entry in field.entries().items() if field else ():
        with entry.blamed():
            RuntimeEnv()[key] = entry.value
    return _mapping(field)


def _logging(field: Field | None) -> dict[str, Any] | None:
    known = [each.name for each in dataclasses.fields(LoggingConfig)]
    return _options(field, known, LoggingConfig) or None


def _proxy_location(field: Field | None) -> str | None:
    if field is None or field.value is None:
        return None
    with field.blamed():
        checks.one_of("proxy_location", field.value, ProxyLocation)
    return field.text()
