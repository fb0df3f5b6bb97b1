"""What `import ray` finds under the alias. It puts localray in its own place."""

import importlib.util
import os
import sys


def __getattr__(name: str) -> object:
    """Serves a thread whose `import ray` caught this module before it was replaced."""
    if name in ("__path__", "__version__") or not name.startswith("__"):
        return getattr(importlib.import_module("localray"), name)
    raise AttributeError(name)


def _load_enclosing_package() -> None:
    """For an interpreter that cannot import localray, as when that is an uninstalled checkout."""
    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    spec = importlib.util.spec_from_file_location("localray", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    module = sys.modules["localray"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if importlib.util.find_spec("localray") is None:
    _load_enclosing_package()
if not importlib.import_module("localray.core.real_ray").is_engine():
    importlib.import_module("localray.compat.alias").activate()
sys.modules["ray"] = sys.modules["localray"]
