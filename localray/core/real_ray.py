"""Settles what the names `localray` and `ray` mean in this process.

Both are localray under the alias, and both are Ray under the hand-off. If each is itself, that is
a cause for a warning.
"""

from __future__ import annotations

import importlib
import os
import sys

from localray.core.lazy import Refuser

ENGINE = "LOCALRAY_ENGINE"

# The alias is on in a process that has this directory on its import path.
ALIAS_DIRECTORY = os.path.join(
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "compat", "site"
)

# Importing Ray always loads this. Asking whether Ray is installed does not, and nor does an
# unrelated module that is called `ray`.
_RAY_CORE = "ray._raylet"
_NOT_ON_WINDOWS = (
    "Windows is outside localray. Run this program in WSL, or on Ray itself: install the extra "
    f"localray[ray] and set {ENGINE}=ray."
)
_NOT_THE_CULPRIT = (
    "importlib",
    "_frozen_importlib",
    "_frozen_importlib_external",
    "localray",
    "ray",
)


def choose_engine() -> None:
    """The last step of `import localray`."""
    engine = os.environ.get(ENGINE) or ("ray" if _is_worker_of_ray() else "localray")
    if engine == "ray":
        importlib.import_module("localray.compat.handoff").activate()
        return
    if engine != "localray":
        raise ImportError(f"{ENGINE} must be 'localray' or 'ray', but is {engine!r}.")
    if sys.platform == "win32":
        if "_pytest" not in sys.modules:  # It loads our plugin even for a suite with no use for it.
            raise ImportError(_NOT_ON_WINDOWS)
        sys.meta_path.insert(0, _PluginOnly())
    sys.meta_path.append(Refuser())
    watch()


def is_engine() -> bool:
    """Whether `localray` has become Ray. Changing the variable after the import does nothing."""
    return sys.modules["localray"].__name__ == "ray"


def _is_worker_of_ray() -> bool:
    """A cluster that was running already does not pass the driver's variables to its workers."""
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return worker is not None and worker.mode == sys.modules["ray"].WORKER_MODE


def is_imported() -> bool:
    return _RAY_CORE in sys.modules and sys.modules.get("ray") is not sys.modules["localray"]


def watch() -> None:
    """Follow the alias if it is on. If not, warn as soon as the real Ray is here too."""
    if is_imported():
        _sentry.warn()
    elif ALIAS_DIRECTORY in sys.path:
        # By name, since it is the environment that asks for the top layer and not this one.
        importlib.import_module("localray.compat.alias").activate()
    elif _sentry not in sys.meta_path:
        sys.meta_path.insert(0, _sentry)


class _PluginOnly:
    """An import finder that refuses the runtime, on Windows."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("localray.") and name.split(".")[1] not in ("core", "testing"):
            raise ImportError(_NOT_ON_WINDOWS)


class _Sentry:
    """An import finder that only looks on."""

    _has_warned = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _RAY_CORE and sys.modules.get("ray") is not sys.modules.get("localray"):
            self.warn()

    def warn(self) -> None:
        import warnings

        if self._has_warned or _is_only_a_plugin():
            return
        self._has_warned = True
        frame = sys._getframe()
        while frame.f_back and _package(frame.f_globals) in _NOT_THE_CULPRIT:
            frame = frame.f_back
        warnings.warn_explicit(
            "This process has imported both localray and the real Ray. They share no runtime, "
            "refs or actors, so whatever comes from `ray` will start a Ray cluster of its own. "
            "Change each remaining import of `ray` to `localray`, or start the program with "
            "`localray run`, which makes `ray` mean localray in libraries too.",
            RuntimeWarning,
            frame.f_code.co_filename,
            frame.f_lineno,
        )


def _is_only_a_plugin() -> bool:
    """pytest imports localray wherever it is installed, even for a suite that is Ray's alone."""
    return "localray.testing.plugin" in sys.modules and "localray.client" not in sys.modules


def _package(namespace: dict[str, object]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


_sentry = _Sentry()
