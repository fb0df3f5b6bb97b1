"""Decides whether workers can import a module, or must be sent its code."""

import os
import sys
import time
from importlib.machinery import ModuleSpec
from types import ModuleType

import cloudpickle

from localray.core import system
from localray.protocol.values import PathEntry
from localray.shipping.choice import Way, choose


class Importability:
    def __init__(self, job_path: list[bytes]) -> None:
        self.are_in_place = False
        self._job_path = set(job_path)
        self._late: tuple[object, list[PathEntry]] = None, []  # With what they were found from.
        self._verdicts: dict[str, PathEntry | None] = {"__main__": None, "builtins": None}
        self._named: set[str] = set()  # The packages that workers were told to import.
        self._outdated: set[str] = set()
        self._fresh_since = time.time()  # No worker has read a module before then.

    def set_shares_process(self, shares_process: bool) -> None:
        """In `local_mode`, say whether every worker is a thread of this process."""
        self.are_in_place = choose(shares_process=shares_process) is Way.IN_PLACE

    def late_entries(self) -> list[PathEntry]:
        """What was added to the import path after the job started."""
        state = system.working_directory(), *sys.path
        known, late = self._late
        if state != known:  # Each new closure asks, and making the paths absolute is slow.
            entries = list(map(os.fsencode, system.import_path()))
            late = [
                (entry, self._job_path.isdisjoint(entries[index:]))
                for index, entry in enumerate(entries)
                if entry not in self._job_path
            ]
            self._late = state, late
        return late

    def prepare(self, name: str) -> PathEntry | None:
        """Make the module's contents fit to travel. Returns a path entry that the reader needs."""
        if name not in self._verdicts and isinstance(module := sys.modules.get(name), ModuleType):
            self._verdicts[name] = self._examine(name, module)
        return self._verdicts.get(name)

    def note_reload(self, module: ModuleType) -> bool:
        """Returns whether workers may have the module as it was before an edit."""
        if module.__name__.partition(".")[0] not in self._named:
            return False
        try:
            is_edited = os.path.getmtime(vars(module).get("__file__") or "") > self._fresh_since
        except OSError:
            return False
        if is_edited:
            self._outdated.add(module.__name__)
        return is_edited

    def note_fresh_workers(self) -> None:
        self._outdated, self._fresh_since = set(), time.time()

    def take_outdated(self) -> list[str]:
        outdated, self._outdated = self._outdated, set()
        return sorted(outdated)

    def _examine(self, name: str, module: ModuleType) -> PathEntry | None:
        top = name.partition(".")[0]
        if top == "localray":
            return None  # Every worker has it. Looking would need a descriptor, even for an error.
        file = vars(module).get("__file__")
        spec = _find(top)
        is_importable = spec is not None and _leads_to(spec, sys.modules.get(top), file)
        if choose(is_importable=is_importable) is not Way.BY_VALUE:
            assert spec
            self._named.add(top)
            places = spec.submodule_search_locations or [spec.origin or ""]
            roots = {os.fsencode(os.path.dirname(os.path.abspath(place))) for place in places}
            return next((entry for entry in self.late_entries() if entry[0] in roots), None)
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
    loaded_from: str | None = getattr(package, "__file__", None)  # pytest's stand-ins have none.
    if spec.has_location and loaded_from:
        return os.path.realpath(loaded_from) == os.path.realpath(spec.origin or "")
    places = spec.submodule_search_locations  # A namespace package is any directory of that name.
    return not (places and file) or any(
        os.path.realpath(file).startswith(os.path.realpath(place) + os.sep) for place in places
    )
