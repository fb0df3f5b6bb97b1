"""Decides which file system a URI names, so that it leads to one place in every library.

A file system here is pyarrow's or fsspec's. Neither package is imported until a URI needs it.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import urllib.parse
from typing import Any

from localray.core.optional import require
from localray.core.text import without_credentials

# The schemes that pyarrow can open, each with the names under which fsspec keeps its settings.
_ARROW_SCHEMES = {
    "s3": ("s3", "s3a"),
    "gs": ("gs", "gcs"),
    "gcs": ("gs", "gcs"),
    "abfs": ("abfs", "az"),
    "abfss": ("abfs", "az"),
    "hdfs": ("hdfs",),
    "viewfs": (),
}
# What an option may contain, but a URI may not. A valid escape such as %20 keeps its meaning.
_UNESCAPED = re.compile(r"[^-\w.~/:?@!$&'()*+,;=%]|%(?![0-9A-Fa-f]{2})", re.ASCII)
_STAND_IN = "path"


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


def resolve(uri: str, *, extra: str, unescape: bool = False) -> tuple[Any, str]:
    """The file system that a URI names, and the path within it.

    With `unescape`, %20 in the path of one of pyarrow's schemes is a space, whichever package
    opens it. `extra` is the extra of localray to suggest if that package is missing.
    """
    path, options = split_options(uri)
    scheme, _, rest = path.partition("://")
    authority, slash, inner = rest.partition("/")
    if scheme == "s3" and ":" in authority and "@" not in authority and "@" in uri:
        # pyarrow would take the start of the secret key for a port, and repeat it in its error.
        raise ValueError(
            "The secret key in an s3:// URI has a character that must be escaped, such as a slash "
            "as %2F. Escape it, or give the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    shown = without_credentials(uri)
    if scheme in _ARROW_SCHEMES:
        inner = urllib.parse.unquote(inner) if unescape else inner
        if options or not _is_left_to_fsspec(scheme, authority):
            require("pyarrow.fs", f"storage at {shown}", extra=extra)
            settings = os.getpid(), frozenset(os.environ.items())
            system, root = _open_root(f"{scheme}://{authority}", options, settings)
            return system, (root + inner).rstrip("/") or root
    if "endpoint_override=" in path:
        raise ValueError(f"Only s3:// and gs:// take an endpoint_override, but got {shown}.")
    scheme = scheme.removeprefix("fsspec+")  # That is how pyarrow spells fsspec's schemes.
    fsspec = require("fsspec.core", f"storage at {shown}", extra=extra)
    system, inner = fsspec.url_to_fs(f"{scheme}://{authority}{slash}{inner}")
    system.invalidate_cache()  # fsspec reuses the object, and other processes write there too.
    return system, inner


def path_within(system: Any, path: str) -> str:
    """The path as a file system that the user has given takes it, which is without a scheme."""
    if is_fsspec(system):
        return str(system._strip_protocol(path))
    return path.partition("://")[2] if is_uri(path) else path


def check_filesystem(system: object, name: str = "storage_filesystem") -> None:
    if not (system is None or _is_arrows(system, "FileSystem") or is_fsspec(system)):
        raise TypeError(f"{name} must be a file system of pyarrow or fsspec, but got {system!r}.")


def is_fsspec(system: object) -> bool:
    return hasattr(system, "_strip_protocol") and not isinstance(system, type)


def is_local_disk(system: object) -> bool:
    return _is_arrows(system, "LocalFileSystem")


def unwrapped(system: Any) -> Any:
    """The file system of fsspec that one of pyarrow's wraps, or else the one that was given."""
    handler: Any = getattr(system, "handler", None)
    return handler.fs if _is_arrows(handler, "FSSpecHandler") else system


def _is_arrows(value: object, name: str) -> bool:
    """This compares the names of classes, because pyarrow may be missing."""
    kinds = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__)
    return ("pyarrow", name) in kinds


@functools.lru_cache(maxsize=16)
def _open_root(root: str, options: str, settings: object) -> tuple[Any, str]:
    """pyarrow's file system for `scheme://authority`, and what begins each path within it.

    This is cached, because it may ask a server for a region and credentials. `settings` makes a
    fork connect anew, as well as a process that has changed its endpoint or keys.
    """
    import pyarrow.fs

    query = _UNESCAPED.sub(lambda match: urllib.parse.quote(match[0]), options)
    try:
        # pyarrow is not shown the real path, because it refuses spaces and brackets there.
        system, path = pyarrow.fs.FileSystem.from_uri(with_options(f"{root}/{_STAND_IN}", query))
    except pyarrow.ArrowInvalid as error:
        problem = f"pyarrow cannot open {with_options(root, options)} ({error})"
        # A space that was pasted along with a key would make the URI seem to end there.
        problem = without_credentials(problem.replace(root, "".join(root.split())))
        raise ValueError(
            f"{problem}. Correct the URI, or pass a file system of fsspec beside it."
        ) from None
    return system, path.removesuffix(_STAND_IN)


def _is_left_to_fsspec(scheme: str, authority: str) -> bool:
    """Whether pyarrow is missing, or would miss an endpoint or keys that were given to fsspec."""
    if not (fsspec := _optional("fsspec")):
        return False
    if not _optional("pyarrow.fs"):
        return True
    package = fsspec.registry.get(scheme, fsspec.AbstractFileSystem).__module__.partition(".")[0]
    if package not in ("adlfs", "fsspec", "gcsfs", "s3fs"):
        return True  # The user has registered a class of their own.
    if scheme.startswith("abfs"):
        # adlfs takes what precedes the path for a container, so it cannot open a bare host name.
        return ("." not in authority or "@" in authority) and _can_open(fsspec, scheme)
    if "@" in authority and scheme != "hdfs":
        return False  # Only pyarrow reads keys from a URI.
    settings = [fsspec.config.conf.get(name) for name in _ARROW_SCHEMES[scheme]]
    if "endpoint" in repr(settings):
        return True  # An error about a missing package is better than using another server.
    is_configured = any(settings) or (scheme == "s3" and _aws_config_has_endpoint())
    return is_configured and _can_open(fsspec, scheme)


def _can_open(fsspec: Any, scheme: str) -> bool:
    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError):
        return False
    return True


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
