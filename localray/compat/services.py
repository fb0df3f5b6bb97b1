"""`ray._private.services`."""

from localray.overview import get_node_ip_address

__all__ = ["get_node_ip_address"]
