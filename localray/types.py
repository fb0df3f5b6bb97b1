"""The types that Ray programs use in annotations."""

from localray.client.refs import ObjectRef

__all__ = ["ObjectRef"]
