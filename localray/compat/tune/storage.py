"""`ray.train._internal.storage`."""

from localray.training.storage_context import StorageContext

__all__ = ["StorageContext"]
