"""Runtime environment plugins: their interface, and running them for a worker that is starting.

They run in a helper process, once per environment and node, so they can be killed and leave
nothing imported in the worker.
"""

from __future__ import annotations

import fcntl
import hashlib
import importlib
import inspect
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from localray.core import hints
from localray.node.cache import newest_first
from localray.shipping import runtime_env
from localray.transport import processes

_MOST_RECORDS = 1000


class RuntimeEnvContext:
    """What a plugin may change about how workers start."""

    def __init__(
        self,
        command_prefix: list[str] | None = None,
        env_vars: dict[str, str] | None = None,
        py_executable: str | None = None,
    ) -> None:
        self.command_prefix = command_prefix or []  # Shell words, such as ["cd", "/data", "&&"].
        self.env_vars = env_vars or {}
        self.py_executable = py_executable or sys.executable


class RuntimeEnvPlugin:
    """Handles the field `name` of runtime environments. Lower priorities run first."""

    name: str = ""
    priority: int = 10

    @staticmethod
    def validate(runtime_env_dict: dict[str, Any]) -> None:
        """Raise if the field is not acceptable."""

    def get_uris(self, runtime_env: dict[str, Any]) -> list[str]:
        """What `create` makes. Each is made once per node. With none, it is called with None."""
        return []

    async def create(
        self,
        uri: str | None,
        runtime_env: dict[str, Any],
        context: RuntimeEnvContext,
        logger: logging.Logger,
    ) -> float:
        """Build or download something. It may be a plain function too."""
        return 0

    def modify_context(
        self,
        uris: list[str],
        runtime_env: dict[str, Any],
        context: RuntimeEnvContext,
        logger: logging.Logger,
    ) -> None:
        """Change how this environment's workers start."""


def build(env: str, node_directory: bytes, context: RuntimeEnvContext) -> RuntimeEnvContext:
    """Let the plugins change `context`, which has the result of the built-in fields."""
    with _locked_record(node_directory, env) as record:
        if not record.read():
            _forget_old_records(node_directory)
            helper = processes.fork(partial(_run, env, node_directory, context, record))
            if os.waitpid(helper, 0)[1]:
                os._exit(1)  # The helper's traceback is on our stderr, for control to pass on.
        record.seek(0)
        return RuntimeEnvContext(**json.load(record))


def _forget_old_records(directory: bytes) -> None:
    """If one of them is needed again after all, the plugins run again."""
    for path in newest_first(Path(os.fsdecode(directory)).glob("env-*"))[_MOST_RECORDS:]:
        path.unlink(missing_ok=True)


@contextmanager
def _locked_record(directory: bytes, key: str) -> Iterator[TextIO]:
    """A locked file that stays empty until the work for this key is done."""
    with open(
        directory + b"/env-" + hashlib.sha256(key.encode()).hexdigest().encode(), "a+"
    ) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.utime(file.fileno())
        file.seek(0)
        yield file


def _run(env: str, node_directory: bytes, context: RuntimeEnvContext, record: TextIO) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    fields = runtime_env.parse(env)
    plugins = [plugin for plugin in _configured() if plugin.name in fields]
    for field in set(runtime_env.plugin_fields(env)) - {plugin.name for plugin in plugins}:
        raise LookupError(f"No plugin in this node's {runtime_env.PLUGINS} handles {field!r}.")
    for plugin in plugins:
        type(plugin).validate(fields)
        uris = plugin.get_uris(fields)
        for uri in uris:
            with _locked_record(node_directory, f"{plugin.name} {uri}") as made:
                if not made.read():
                    _call(plugin.create, uri, fields, context)
                    made.write(uri or "made")
        if not uris:
            _call(plugin.create, None, fields, context)
        _call(plugin.modify_context, uris, fields, context)
    kept = ("command_prefix", "env_vars", "py_executable")
    record.write(json.dumps({name: getattr(context, name) for name in kept}))
    record.flush()


def _configured() -> list[RuntimeEnvPlugin]:
    ranked = []
    for entry in json.loads(os.environ.get(runtime_env.PLUGINS) or "[]"):
        module, _, name = entry["class"].rpartition(".")
        plugin = getattr(importlib.import_module(module), name)()
        ranked.append((entry.get("priority", plugin.priority), plugin))
    return [plugin for _, plugin in sorted(ranked, key=lambda item: item[0])]


def _call(method: Callable[..., Any], *args: object) -> None:
    if len(hints.signature(method).parameters) > len(args):
        args = (*args, logging.getLogger("localray.plugins"))
    if inspect.iscoroutine(result := method(*args)):
        import asyncio

        asyncio.run(result)
