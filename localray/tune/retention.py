"""Stored pickles name this module, so it must stay although its content has moved."""

from localray.training.retention import SavedCheckpoint

__all__ = ["SavedCheckpoint"]
