"""Run Ray programs without Ray: `import localray as ray`."""

import sys as _sys
from typing import TYPE_CHECKING

from localray.core import lazy as _lazy
from localray.core import real_ray as _real_ray
from localray.core.version import __version__

if TYPE_CHECKING:
    from localray import actor, cloudpickle, exceptions, remote_function, runtime_context, util
    from localray.api import cancel, get, get_actor, kill, method, put, remote, wait
    from localray.client.calls.generator_items import DynamicObjectRefGenerator
    from localray.client.console import logger as logger
    from localray.client.generators import ObjectRefGenerator
    from localray.client.logging_config import LoggingConfig
    from localray.client.refs import ObjectID, ObjectRef
    from localray.core.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID
    from localray.driver.session import init, is_initialized, shutdown
    from localray.overview import available_resources, cluster_resources, nodes
    from localray.runtime_context import get_gpu_ids, get_runtime_context
    from localray.util.state.trace import timeline
else:

    def __getattr__(name):
        return _lazy.lazy_attribute(__name__, name, _SOURCES, "cluster")

    def __dir__():
        return __all__


SCRIPT_MODE, WORKER_MODE = 0, 1  # The values of `get_runtime_context().worker.mode`.

_SOURCES = {
    "localray.api": "cancel get get_actor kill method put remote wait",
    "localray.client.console": "logger",
    "localray.client.logging_config": "LoggingConfig",
    "localray.client.calls.generator_items": "DynamicObjectRefGenerator",
    "localray.client.generators": "ObjectRefGenerator",
    "localray.client.refs": "ObjectID ObjectRef",
    "localray.core.ids": "ActorID JobID NodeID PlacementGroupID TaskID WorkerID",
    "localray.driver.session": "init is_initialized shutdown",
    "localray.overview": "available_resources cluster_resources nodes",
    "localray.runtime_context": "get_gpu_ids get_runtime_context",
    "localray.util.state.trace": "timeline",
}

__all__ = [
    "ActorID",
    "DynamicObjectRefGenerator",
    "JobID",
    "LoggingConfig",
    "NodeID",
    "ObjectID",
    "ObjectRef",
    "ObjectRefGenerator",
    "PlacementGroupID",
    "TaskID",
    "WorkerID",
    "__version__",
    "actor",
    "available_resources",
    "cancel",
    "cloudpickle",
    "cluster_resources",
    "exceptions",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "remote_function",
    "runtime_context",
    "shutdown",
    "timeline",
    "util",
    "wait",
]

_sys.meta_path.insert(0, _lazy.Finder())
_real_ray.choose_engine()
