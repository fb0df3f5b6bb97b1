"""Utilities, under Ray's names."""

from typing import TYPE_CHECKING

from localray.core.lazy import lazy_attribute

if TYPE_CHECKING:
    from localray.overview import get_node_ip_address, list_named_actors, renew_workers
    from localray.util.serialization import (
        deregister_serializer,
        inspect_serializability,
        register_serializer,
    )
else:

    def __getattr__(name):
        return lazy_attribute(__name__, name, _SOURCES, "serialization")


_SOURCES = {
    "localray.overview": "get_node_ip_address list_named_actors renew_workers",
    "localray.util.serialization": (
        "deregister_serializer inspect_serializability register_serializer"
    ),
}

__all__ = [
    "deregister_serializer",
    "get_node_ip_address",
    "inspect_serializability",
    "list_named_actors",
    "register_serializer",
    "renew_workers",
]
