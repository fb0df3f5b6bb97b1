"""The script with which a worker starts in an interpreter that its environment has chosen.

This is a script because launchers such as `uv run` take no `-c`. That interpreter's own packages
come first, and the node's make up for what it lacks. localray itself is always the node's.
"""

import json
import os
import sys

NODE = "LOCALRAY_NODE_PYTHON"  # The node's version of Python, and its import path.


def main() -> None:
    version, path = json.loads(os.environ.pop(NODE))
    if list(sys.version_info[:2]) != version:
        sys.exit(
            f"{sys.executable} is Python {sys.version.split()[0]}, but functions are pickled for "
            f"{version[0]}.{version[1]}. Give py_executable an interpreter of that version."
        )
    here = os.path.dirname(os.path.realpath(__file__))
    own = [entry for entry in sys.path if os.path.realpath(entry) != here]
    sys.path[:] = [os.path.normpath(here + "/../.."), *own, *path]
    from importlib import import_module

    import_module("localray")
    del sys.path[0]
    import_module("localray.bootstrap").main()


if __name__ == "__main__":
    main()
