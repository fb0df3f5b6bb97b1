"""Decides whether workers can import a module, or must be sent its code."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import cloudpickle


class Importability:
    def __init__(self, job_path: list[bytes]) -> None:
        self._job_path = set(job_path)
        self._verdicts: dict[str, bytes | None] = {"__main__": None, "builtins": None}

    def late_entries(self) -> list[bytes]:
        """What was added to the import path after the job started."""
        entries = (os.fsencode(os.path.abspath(e)) for e in sys.path if isinstance(e, str))
        return [entry for entry in entries if entry not in self._job_path]

    def prepare(self, name: str) -> bytes | None:
        """Make the module's contents fit to travel. Returns a path entry that the reader needs."""
        if name not in self._verdicts and isinstance(module := sys.modules.get(name), ModuleType):
            self._verdicts[name] = self._examine(name, module)
        return self._verdicts.get(name)

    def _examine(self, name: str, module: ModuleType) -> bytes | None:
        top = name.partition(".")[0]
        file = vars(module).get("__file__")
        spec = _find(top)
        if spec and _leads_to(spec, sys.modules.get(top), file):
            places = spec.submodule_search_locations or [spec.origin or ""]
            roots = {os.fsencode(os.path.dirname(os.path.abspath(place))) for place in places}
            return next((entry for entry in self.late_entries() if entry in roots), None)
        if module.__name__ == name and (file is None or file.endswith(".py")):
            cloudpickle.register_pickle_by_value(module)
        return None


def _find(name: str) -> ModuleSpec | None:
    """What a fresh import would find. importlib's own find_spec answers from sys.modules."""
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, None)):
            return spec
    return None


def _leads_to(spec: ModuleSpec, package: object, file: str | None) -> bool:
    if spec.has_location:
        loaded_from = getattr(package, "__file__", None) or spec.origin
        return os.path.realpath(loaded_from or "") == os.path.realpath(spec.origin or "")
    places = spec.submodule_search_locations  # A namespace package is any directory of that name.
    return not (places and file) or any(
        os.path.realpath(file).startswith(os.path.realpath(place) + os.sep) for place in places
    )
