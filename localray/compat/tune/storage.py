"""`ray.train._internal.storage`."""

from localray.tune.storage.context import StorageContext

__all__ = ["StorageContext"]
