"""Finds the store that a URI names, or that the user's own file system stands for."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from localray.core.optional import require
from localray.tune.storage.stores import ArrowStore, FsspecStore, Store

# The schemes that go through pyarrow, each with the names under which fsspec keeps its settings.
_ARROW_SCHEMES = {
    "s3": ("s3", "s3a"),
    "gs": ("gs", "gcs"),
    "gcs": ("gs", "gcs"),
    "hdfs": ("hdfs",),
    "viewfs": (),
}


def is_uri(path: str) -> bool:
    return "://" in path


def split_options(uri: str) -> tuple[str, str]:
    """Split off what follows the last question mark, in a URI of pyarrow's."""
    if "?" not in uri or uri.partition("://")[0] not in _ARROW_SCHEMES:
        return uri, ""
    path, _, options = uri.rpartition("?")
    return path, options


def with_options(path: str, options: str) -> str:
    """The inverse of `split_options`, even for a path that has a question mark of its own."""
    is_ambiguous = split_options(path)[0] != path
    return f"{path}?{options}" if options or is_ambiguous else path


def open_uri(uri: str) -> tuple[Store, str]:
    """The store, and the path within it."""
    path, options = split_options(uri)
    scheme, _, rest = path.partition("://")
    if scheme in _ARROW_SCHEMES and (options or not _is_left_to_fsspec(scheme)):
        # pyarrow is shown only the root, because it refuses spaces and brackets in a URI's path.
        authority, slash, inner = rest.partition("/")
        require("pyarrow.fs", f"storage at {uri}", extra="tune")
        store, root = _open_root(with_options(f"{scheme}://{authority}/", options), os.getpid())
        return store, root.rstrip("/") + slash + inner
    if "endpoint_override=" in path:
        raise ValueError(f"Only s3:// and gs:// take an endpoint_override, but got {uri}.")
    system, inner = require("fsspec.core", f"storage at {uri}", extra="tune").url_to_fs(path)
    return FsspecStore(system), inner


def open_filesystem(system: Any, path: str) -> tuple[Store, str]:
    """The store for a file system of pyarrow's or fsspec's, and the path within it."""
    if _is_instance(getattr(system, "handler", None), "pyarrow", "FSSpecHandler"):
        system = system.handler.fs  # The handler would take brackets in a name for a pattern.
    if _is_instance(system, "fsspec", "AbstractFileSystem"):
        return FsspecStore(system), system._strip_protocol(path)
    return ArrowStore(system), path.partition("://")[2] if is_uri(path) else path


def check_filesystem(system: object, name: str = "storage_filesystem") -> None:
    if not (
        system is None
        or _is_instance(system, "pyarrow", "FileSystem")
        or _is_instance(system, "fsspec", "AbstractFileSystem")
    ):
        raise TypeError(f"{name} must be a file system of pyarrow or fsspec, but got {system!r}.")


def is_local_disk(system: object) -> bool:
    return _is_instance(system, "pyarrow", "LocalFileSystem")


def _is_instance(value: object, package: str, name: str) -> bool:
    """By the name of the class, because either package may be missing."""
    kinds = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__)
    return (package, name) in kinds


@functools.lru_cache(maxsize=16)
def _open_root(uri: str, pid: int) -> tuple[Store, str]:
    """Cached, because it may ask for a region and credentials. A fork must connect anew."""
    import pyarrow.fs

    system, root = pyarrow.fs.FileSystem.from_uri(uri)
    return ArrowStore(system), root


def _is_left_to_fsspec(scheme: str) -> bool:
    """Whether pyarrow is missing, or would miss an endpoint or keys that were given to fsspec."""
    if not (fsspec := _optional("fsspec")):
        return False
    is_configured = any(fsspec.config.conf.get(name) for name in _ARROW_SCHEMES[scheme])
    package = fsspec.registry.get(scheme, fsspec.AbstractFileSystem).__module__.partition(".")[0]
    is_users_class = package not in ("fsspec", "gcsfs", "s3fs")
    needs_s3fs = scheme == "s3" and _aws_config_has_endpoint() and bool(_optional("s3fs"))
    return is_configured or is_users_class or needs_s3fs or not _optional("pyarrow.fs")


def _aws_config_has_endpoint() -> bool:
    """s3fs follows an endpoint in that file, and pyarrow does not."""
    try:
        with open(os.path.expanduser(os.getenv("AWS_CONFIG_FILE", "~/.aws/config")), "rb") as file:
            return b"endpoint_url" in file.read()
    except OSError:
        return False


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None
