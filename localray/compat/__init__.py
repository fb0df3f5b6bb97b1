"""Runs unchanged Ray programs, by making `import ray` give localray."""

import sys

from localray.compat import alias, environment
from localray.core import real_ray

__all__ = ["install"]


def install() -> None:
    """Make `import ray` give localray: here, in workers, and in processes started from now on.

    This is `localray run` from the inside. Call it before anything imports `ray`. It lasts as
    long as the process does, and a second call changes nothing.
    """
    if real_ray.is_engine():
        return  # The two names mean the same already.
    if (other := sys.modules.get("ray")) not in (None, sys.modules["localray"]):
        raise RuntimeError(
            f"`ray` has already been imported, as {other!r}. Call localray.compat.install() before "
            "anything imports it, or start the program with `localray run`."
        )
    environment.check()
    environment.export()
    if real_ray.ALIAS_DIRECTORY not in sys.path:
        sys.path.insert(0, real_ray.ALIAS_DIRECTORY)  # Workers get this path, and so the alias.
    alias.activate()
