"""Stored pickles name this module, so it must stay although its content has moved."""

from localray.filesystems.location import Location

__all__ = ["Location"]
