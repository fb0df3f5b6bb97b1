"""Stored pickles name this module, so it must stay although its content has moved."""

from localray.training.storage_context import StorageContext

__all__ = ["StorageContext"]
