"""Ray's home for the classes of `serve.status()` and for `LoggingConfig`."""

from localray.serve.config import LoggingConfig
from localray.serve.statuses import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
    ProxyStatus,
    ServeStatus,
)

__all__ = [
    "ApplicationStatus",
    "ApplicationStatusOverview",
    "DeploymentStatus",
    "DeploymentStatusOverview",
    "LoggingConfig",
    "ProxyStatus",
    "ServeStatus",
]
