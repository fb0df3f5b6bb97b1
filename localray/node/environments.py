"""Prepares a new worker's runtime environment, in that worker, before any user code is loaded."""

import json
import os
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from localray.node.cache import Cache
from localray.protocol.specs import WorkerSpec
from localray.shipping import env_fields, runtime_env

_WORKING_DIR = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"


class Prepared(NamedTuple):
    variables: dict[str, str]
    launcher: str  # Shell text that stands in for the interpreter, if anything does.
    is_stale: bool  # This process has imported a module of which the environment has its own.


def prepare(spec: WorkerSpec) -> Prepared:
    """Build what this node lacks, and enter the working directory. A failure ends the process."""
    fields, cache = runtime_env.parse(spec.env), Cache(spec.node.directory)
    path = [_directory(spec, cache, "module", uri) for uri in fields.get("py_modules", ())]
    if uri := fields.get("working_dir"):
        # Tasks write here, so this copy is separate from that of a module with the same URI.
        directory = _directory(spec, cache, "directory", uri)
        os.chdir(directory)
        os.environ.update({_WORKING_DIR: directory, "PWD": directory})
        path.append(directory)
    is_stale = any(name.partition(".")[0] in sys.modules for name in _importable(path))

    variables, python = runtime_env.variables(spec.env), sys.executable
    for installer in fields.keys() & env_fields.INSTALLERS:
        root = _virtual_environment(cache, installer, fields[installer], variables)
        commands = variables.get("PATH", os.environ.get("PATH", os.defpath))
        variables |= {"VIRTUAL_ENV": root, "PATH": f"{root}/bin{os.pathsep}{commands}"}
        python = shlex.quote(f"{root}/bin/python")
        if "py_executable" in fields:  # That interpreter would not see these packages by itself.
            path.append(runtime_env.site_packages(root))
    python, prefix = fields.get("py_executable", python), []

    if runtime_env.plugin_fields(spec.env):
        from localray.node import plugins

        context = plugins.RuntimeEnvContext(env_vars=variables, py_executable=python)
        built = plugins.build(spec.env, spec.node.directory, context)
        variables, python, prefix = built.env_vars, built.py_executable, built.command_prefix
    launcher = " ".join([*prefix, "exec", python]) if prefix or python != sys.executable else ""
    os.environ[runtime_env.PACKAGE_PATH] = json.dumps(path)
    return Prepared(variables, launcher, is_stale)


def _directory(spec: WorkerSpec, cache: Cache, use: str, uri: str) -> str:
    if not env_fields.is_on_node(uri):
        return str(cache.use(f"{use} {uri}", partial(_unpack, spec, uri)))
    directory = uri.removeprefix(env_fields.ON_NODE)
    if not os.path.isdir(directory):
        print(f"Cannot use {uri}: no such directory. Make it on every node.", file=sys.stderr)
        os._exit(1)  # Control passes on what is on stderr.
    return directory


def _importable(path: list[str]) -> list[str]:
    """List the modules and regular packages. A namespace package shadows nothing, so is omitted."""
    return [
        entry.name
        for directory in path
        for entry in Path(directory).iterdir()
        if entry.suffix in (".py", ".so") or os.path.exists(entry / "__init__.py")
    ]


def _virtual_environment(
    cache: Cache, installer: str, wanted: dict[str, Any], variables: dict[str, str]
) -> str:
    """Runtime environments share a virtual one if they agree in all that the installer reads."""
    text = json.dumps(wanted, sort_keys=True)
    if snapshot := wanted.get(env_fields.SNAPSHOT):
        from localray.shipping import requirements

        text += requirements.whole_text(snapshot)  # An included file may name variables too.
    read = [
        (name, value)
        for name, value in sorted({**os.environ, **variables}.items())
        if name.startswith(("PIP_", "UV_")) or f"${name}" in text or f"${{{name}}}" in text
    ]
    key = json.dumps([installer, text, read])
    return str(cache.use(key, partial(_install, installer, wanted, variables)))


# These two functions run in the cache's child process, so the worker does not pay for the imports.


def _unpack(spec: WorkerSpec, uri: str, directory: Path) -> None:
    from localray.node import downloads

    downloads.unpack(spec, uri, directory)


def _install(installer: str, wanted: dict[str, Any], variables: dict[str, str], root: Path) -> None:
    from localray.node import installers

    installers.install(installer, wanted, variables, root)
