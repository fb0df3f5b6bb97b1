"""Utilities, under Ray's names."""

from typing import TYPE_CHECKING

from localray.core.lazy import lazy_attribute
from localray.overview import draining_nodes, get_node_ip_address, list_named_actors, renew_workers

# Imported here, once, so that `placement_group` is the function and never the module.
from localray.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from localray.util.serialization import (
    deregister_serializer,
    inspect_serializability,
    register_serializer,
)

if TYPE_CHECKING:
    from localray.util.actor_pool import ActorPool
    from localray.util.completion import as_completed, map_unordered
    from localray.util.debug import disable_log_once_globally, enable_periodic_logging, log_once
    from localray.util.executor import Executor
    from localray.util.metrics import metrics_are_enabled
    from localray.util.portability import note_unportable
    from localray.util.progress_bar import progress
    from localray.util.publishing import publish_status
    from localray.util.state.explaining import explain
    from localray.util.state.samples import collect_metrics
else:

    def __getattr__(name):
        return lazy_attribute(__name__, name, _SOURCES)


_SOURCES = {
    "localray.util.actor_pool": "ActorPool",
    "localray.util.annotations": "PublicAPI",
    "localray.util.completion": "as_completed map_unordered",
    "localray.util.debug": "disable_log_once_globally enable_periodic_logging log_once",
    "localray.util.executor": "Executor",
    "localray.util.metrics": "metrics_are_enabled",
    "localray.util.portability": "note_unportable",
    "localray.util.progress_bar": "progress",
    "localray.util.publishing": "publish_status",
    "localray.util.state.explaining": "explain",
    "localray.util.state.samples": "collect_metrics",
}

__all__ = [
    "ActorPool",
    "Executor",
    "as_completed",
    "collect_metrics",
    "deregister_serializer",
    "disable_log_once_globally",
    "draining_nodes",
    "enable_periodic_logging",
    "explain",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "log_once",
    "map_unordered",
    "metrics_are_enabled",
    "note_unportable",
    "placement_group",
    "placement_group_table",
    "progress",
    "publish_status",
    "register_serializer",
    "remove_placement_group",
    "renew_workers",
]
