"""The processes behind a runtime. Only the two functions here are public."""

from typing import TYPE_CHECKING

from localray.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from localray.cluster.admin import drain_nodes, shutdown_node
else:

    def __getattr__(name):
        return lazy_attribute(__name__, name, {"localray.cluster.admin": " ".join(__all__)}, "")


__all__ = ["drain_nodes", "shutdown_node"]
