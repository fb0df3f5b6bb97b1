"""Serve: applications of replicated classes and functions, behind HTTP and handles."""

from typing import TYPE_CHECKING

from localray.core.lazy import lazy_attribute
from localray.serve.api import (
    RunTarget,
    delete,
    get_app_handle,
    get_deployment_handle,
    get_url,
    run,
    run_many,
    shutdown,
    shutdown_async,
    start,
    status,
)
from localray.serve.asgi import ingress
from localray.serve.config import HTTPOptions
from localray.serve.context import get_multiplexed_model_id, get_replica_context

# Imported here, once, so that `deployment` is the function and never the module.
from localray.serve.deployment import Application, Deployment, deployment

if TYPE_CHECKING:
    from localray.serve.batching import batch
    from localray.serve.multiplex import multiplexed
else:

    def __getattr__(name):
        return lazy_attribute(__name__, name, _SOURCES)


_SOURCES = {"localray.serve.batching": "batch", "localray.serve.multiplex": "multiplexed"}

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "RunTarget",
    "batch",
    "delete",
    "deployment",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "get_url",
    "ingress",
    "multiplexed",
    "run",
    "run_many",
    "shutdown",
    "shutdown_async",
    "start",
    "status",
]
