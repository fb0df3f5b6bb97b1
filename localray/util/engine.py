"""The names of `localray`'s top level, for the modules that `localray.util` exports.

Those modules cannot import the root package, because it imports `util` for type checkers and that
would close a circle. Under the hand-off this module is a second name for `ray`, so code that takes
its functions from here runs on either engine. List only names that Ray has too.
"""

from localray.api import cancel, get, kill, put, remote, wait
from localray.client.refs import ObjectRef
from localray.driver.session import init, is_initialized
from localray.overview import available_resources, cluster_resources, nodes
from localray.runtime_context import get_runtime_context

__all__ = [
    "ObjectRef",
    "available_resources",
    "cancel",
    "cluster_resources",
    "get",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "nodes",
    "put",
    "remote",
    "wait",
]
