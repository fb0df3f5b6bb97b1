"""Stored pickles name this module, so it must stay although its content has moved."""

from localray.training.resources import PlacementGroupFactory, _BadOptionError

__all__ = ["PlacementGroupFactory", "_BadOptionError"]
