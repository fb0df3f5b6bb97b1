"""`ray.air.execution`."""

from localray.tune.execution.resource_managers import (
    FixedResourceManager,
    PlacementGroupResourceManager,
)

__all__ = ["FixedResourceManager", "PlacementGroupResourceManager"]
