"""Where Ray keeps `PlacementGroupFactory`."""

from localray.training.resources import PlacementGroupFactory
from localray.training.resources import as_factory as resource_dict_to_pg_factory

__all__ = ["PlacementGroupFactory", "resource_dict_to_pg_factory"]
