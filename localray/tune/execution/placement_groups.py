"""Where Ray keeps `PlacementGroupFactory`."""

from localray.tune.resources import PlacementGroupFactory
from localray.tune.resources import as_factory as resource_dict_to_pg_factory

__all__ = ["PlacementGroupFactory", "resource_dict_to_pg_factory"]
