"""Sends control the source of the modules beside the script, in case another host lacks them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from localray.protocol.messages import HoldPackage, WritePackage
from localray.protocol.project import Module, Project
from localray.shipping import paths, project

if TYPE_CHECKING:
    from localray.client.client import Client

# They keep `init` quick for a script that lies among much else.
_MOST_BYTES = 16 * 2**20
_MOST_NAMES = 5000  # Of files and directories in one package.


class ProjectShipment:
    def __init__(self, job_path: list[bytes]) -> None:
        self.project = Project(f"project://{os.urandom(16).hex()}", {})
        self._chunks: list[bytes] = []
        self._room = _MOST_BYTES
        found = [module for entry in paths.project_entries(job_path) for module in _modules(entry)]
        # What is imported already is sure to matter, so it gets room first.
        for name, path in sorted(found, key=lambda module: module[0] not in sys.modules):
            self.project.modules[name] = self._add(*os.path.split(path))

    def deliver(self, client: Client) -> None:
        """Without waiting: control reads this before any request for a worker."""
        client.objects.tell(HoldPackage(self.project.uri))
        for index, chunk in enumerate(self._chunks):
            client.objects.tell(WritePackage(self.project.uri, index, len(self._chunks), chunk))

    def _add(self, directory: str, filename: str) -> Module:
        module = Module(os.fsencode(directory), filename, None, is_whole=False)
        sources: project.Sources = {}
        room, is_whole = self._room, True
        with suppress(OSError):
            for count, (path, is_source) in enumerate(_walk(directory, filename)):
                is_whole &= is_source or os.path.isdir(f"{directory}/{path}")
                if is_source:
                    with open(f"{directory}/{path}", "rb") as file:
                        sources[path] = file.read(room + 1)
                    room -= len(sources[path])
                if room < 0 or count > _MOST_NAMES:
                    return module
            module.chunk, module.is_whole, self._room = len(self._chunks), is_whole, room
            self._chunks.append(project.pack(sources))
        return module


def _modules(directory: str) -> Iterator[tuple[str, str]]:
    """The name and path of each that an `import` in this process would take from there."""
    try:
        filenames = sorted(os.listdir(directory))
    except OSError:
        return
    for filename in filenames:
        name, path = filename.removesuffix(".py"), os.path.join(directory, filename)
        if not name.isidentifier() or name in ("localray", "__main__"):
            continue
        if not (spec := PathFinder.find_spec(name)):
            continue
        places = spec.submodule_search_locations or [spec.origin or ""]
        # Any directory is a namespace package, so only one that is in use counts as code.
        is_code = spec.has_location or name in sys.modules
        if is_code and path in map(os.path.abspath, places):
            yield name, path


def _walk(directory: str, filename: str) -> Iterator[tuple[str, bool]]:
    """Each path in a module, from `directory`, and whether it is source that can be imported."""
    path = os.path.join(directory, filename)
    is_named = os.path.basename(filename).removesuffix(".py").isidentifier()
    yield filename, is_named and filename.endswith(".py") and os.path.isfile(path)
    if is_named and os.path.isdir(path) and not os.path.exists(f"{path}/pyvenv.cfg"):
        for name in sorted(os.listdir(path)):
            if name != "__pycache__" and not name.startswith("."):
                yield from _walk(directory, f"{filename}/{name}")
