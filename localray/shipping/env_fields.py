"""The fields of a runtime environment that bring code: what they take, and their one spelling."""

import os
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from localray.core.text import check_name, check_text, suggestion, without_credentials

SHIPPED = "package://"  # Starts the URI of an archive that control keeps.
ON_NODE = "local://"  # Starts the URI of a directory that every node has already.
ARCHIVES = (".zip", ".tar.gz", ".tgz", ".tar.xz")
INSTALLERS = ("pip", "uv")
INSTALL_OPTIONS = {"pip": "pip_install_options", "uv": "uv_pip_install_options"}
SNAPSHOT = "_snapshot"  # In JSON, the key beside `packages` that says which file they are from.


class FileLines(list[str]):
    """The lines of a requirements file. A program sees a list, and an installer gets the file."""

    def __init__(self, lines: Iterable[str], snapshot: Mapping[str, Any]) -> None:
        super().__init__(lines)
        self.snapshot = snapshot


def is_uri(source: str) -> bool:
    return "://" in source


def is_on_node(source: str) -> bool:
    """With the name of an archive, this scheme is fsspec's, and the archive is unpacked."""
    return source.startswith(ON_NODE) and not source.endswith((*ARCHIVES, ".whl"))


def suffix(uri: str) -> str:
    return os.path.splitext(uri.partition("?")[0])[1]


def without_secrets(uri: str) -> str:
    """For messages. A URI may have a password before its host, or a signature in its query."""
    scheme, separator, rest = without_credentials(uri).partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return scheme + separator + host.rpartition("@")[2] + slash + path


def normalize(name: str, env: Mapping[str, Any]) -> dict[str, Any]:
    """Check these fields, and make them JSON data. The others pass as they are."""
    fields = {}
    for field, value in env.items():
        if field not in READERS:
            fields[field] = value
        elif value is not None and (field, value) != ("py_executable", ""):
            fields[field] = READERS[field](f"{name}[{field!r}]", value)
    for installer in INSTALLERS:
        if installer in fields and not fields[installer]["packages"]:
            del fields[installer]
    if all(installer in fields for installer in INSTALLERS):
        raise ValueError(f"{name} has both 'pip' and 'uv'. Give all the packages to one of them.")
    return fields


def to_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Spell out what JSON would lose of a `FileLines`. `normalize` puts it back."""
    return {
        field: {**value, SNAPSHOT: value["packages"].snapshot}
        if field in INSTALLERS and isinstance(value["packages"], FileLines)
        else value
        for field, value in fields.items()
    }


def _source(name: str, value: object, suffixes: tuple[str, ...]) -> str:
    source = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(source, str):
        raise TypeError(f"{name} must be a path or a URI, but got {value!r}.")
    if not source:
        raise ValueError(f"{name} is an empty string. The current directory is '.'.")
    if is_on_node(source):
        if not os.path.isabs(source.removeprefix(ON_NODE)):
            raise ValueError(f"{name} must be like {ON_NODE}/absolute/path, but got {source!r}.")
    elif is_uri(source) and not source.partition("?")[0].endswith(suffixes):
        raise ValueError(
            f"{name} must be the URI of an archive ({', '.join(suffixes)}), but got "
            f"{without_secrets(source)!r}."
        )
    return source


def _working_dir(name: str, value: object) -> str:
    return _source(name, value, ARCHIVES)


def _py_modules(name: str, value: object) -> list[str]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list of modules, paths or URIs, but got {value!r}.")
    entries = [_place_of(name, item) if isinstance(item, ModuleType) else item for item in value]
    return [_source(f"An entry of {name}", entry, (*ARCHIVES, ".whl")) for entry in entries]


def _place_of(name: str, module: ModuleType) -> str:
    if "." in module.__name__:
        raise ValueError(
            f"{name} has {module.__name__}, which cannot be imported without its package. Give "
            f"{module.__name__.partition('.')[0]} instead."
        )
    places = set(getattr(module, "__path__", None) or [getattr(module, "__file__", None)])
    if len(places) > 1 or None in places:
        raise ValueError(
            f"{name} has {module.__name__}, which is not in one file or directory. Give a path."
        )
    return str(places.pop())


def _strings(name: str, value: object) -> list[str]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be of type List[str], but got {value!r}.")
    for item in value:
        check_text(f"An entry of {name}", item)
    return list(value)


def _command(name: str, value: Any) -> str:
    command: str = os.fspath(value) if isinstance(value, os.PathLike) else value
    check_name(name, command)
    return command


def _requirements(name: str, value: object) -> list[str]:
    """A file is read here, since the nodes may not have it."""
    if isinstance(value, FileLines):
        return FileLines(_strings(name, value), value.snapshot)
    if not isinstance(value, str | os.PathLike):
        return list(dict.fromkeys(_strings(name, value)))
    from localray.shipping import requirements

    try:
        snapshot = requirements.take_snapshot(value)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{name} must be a list of requirements or the path of a file of them, but "
            f"{os.fspath(value)!r} cannot be used: {error}."
        ) from None
    return FileLines(requirements.lines_of(snapshot), snapshot)


def _installation(installer: str) -> Callable[[str, object], dict[str, Any]]:
    check, version = f"{installer}_check", f"{installer}_version"
    options = INSTALL_OPTIONS[installer]
    keys = ("packages", check, version, options)

    def read(name: str, value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            return {"packages": _requirements(name, value), check: False}
        for key in value:
            if key not in (*keys, SNAPSHOT):
                raise ValueError(f"{name} has no field {key!r}. {suggestion(str(key), keys)}")
        if "packages" not in value:
            raise ValueError(f"{name} must have the field 'packages', a list of requirements.")
        given = {check: False, **value}
        if snapshot := given.pop(SNAPSHOT, None):
            given["packages"] = FileLines(given["packages"], snapshot)
        given["packages"] = _requirements(f"{name}['packages']", given["packages"])
        if not isinstance(given[check], bool):
            raise TypeError(f"{name}[{check!r}] must be a bool, but got {given[check]!r}.")
        if version in given:
            check_name(f"{name}[{version!r}]", given[version])
        if options in given:
            given[options] = _strings(f"{name}[{options!r}]", given[options])
        return given

    return read


READERS: dict[str, Callable[[str, Any], object]] = {
    "excludes": _strings,
    "pip": _installation("pip"),
    "preload_modules": _strings,
    "py_executable": _command,
    "py_modules": _py_modules,
    "uv": _installation("uv"),
    "working_dir": _working_dir,
}
