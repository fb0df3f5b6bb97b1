"""Imports the modules beside the driver's script on a host that does not have them."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from localray.protocol.messages import ReadPackage, Response
from localray.protocol.project import Module, Project
from localray.protocol.specs import Access
from localray.shipping import project
from localray.transport import network
from localray.transport.blocking import BlockingConnection


def install(job_project: Project, access: Access) -> None:
    finder = _Finder(job_project, access)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)


class _Finder:
    def __init__(self, job_project: Project, access: Access) -> None:
        self._project = job_project
        self._access = access
        self._fetched: dict[str, project.Sources] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if not (module := self._project.modules.get(top)):
            return None
        directory = os.fsdecode(module.directory)
        if top not in self._fetched:
            if name != top or _is_here(name, module):
                return None
            self._fetched[top] = self._fetch(top, module)
        return _locate(name, directory, self._fetched[top])

    def _fetch(self, name: str, module: Module) -> project.Sources:
        """It opens a socket of its own, since any thread or forked child may import."""
        why = "is too large to send, or could not be read"
        if module.chunk is not None:
            with network.open_socket(self._access, self._access.control) as sock:
                control = BlockingConnection(sock)
                control.send([ReadPackage(self._project.uri, module.chunk, token=1)])
                answer = control.receive()
            if isinstance(answer, Response) and answer.body:
                return project.unpack(answer.body)
            why = "has gone with its driver"
        raise ModuleNotFoundError(
            f"No module named {name!r} on this host. The one in {os.fsdecode(module.directory)} "
            f'{why}. Ship it with init(runtime_env={{"working_dir": "."}}), or install it here.',
            name=name,
        )


def _is_here(name: str, module: Module) -> bool:
    """Whether it is on a shared disk, or installed while our copy would lack some files."""
    if os.path.exists(os.path.join(module.directory, os.fsencode(module.filename))):
        return True
    if module.is_whole:
        return False
    others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
    specs = (finder.find_spec(name, None) for finder in others if hasattr(finder, "find_spec"))
    return any(spec and spec.has_location for spec in specs)


def _locate(name: str, directory: str, sources: project.Sources) -> ModuleSpec | None:
    stem = name.replace(".", "/")
    is_directory = any(path.startswith(f"{stem}/") for path in sources)
    for path in (f"{stem}/__init__.py", f"{stem}.py"):
        if path in sources:
            origin = os.path.join(directory, path)
            spec = ModuleSpec(name, _Loader(name, origin, sources[path]), origin=origin)
            spec.has_location = True
            is_directory = path != f"{stem}.py"
            break
    else:
        if not is_directory:
            return None
        spec = ModuleSpec(name, None)  # A namespace package.
    spec.submodule_search_locations = [os.path.join(directory, stem)] if is_directory else None
    return spec


class _Loader(SourceFileLoader):
    """The module has its path on the driver, which is where a traceback should point."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)
