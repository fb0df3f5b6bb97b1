"""Stored pickles name this module, so it must stay although its content has moved."""

from localray.training.codec import Unloadable, script_class

__all__ = ["Unloadable", "script_class"]
