"""Brings an archive to this node, from control or from wherever its URI points, and unpacks it."""

import base64
import hashlib
import itertools
import os
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from localray.core import shortages
from localray.core.text import byte_size, without_credentials
from localray.protocol.messages import ReadPackage, Response
from localray.protocol.specs import WorkerSpec
from localray.shipping import archives, env_fields
from localray.transport import discovery, network
from localray.transport.blocking import BlockingConnection

_BLOCK = 2**20
_READ_TIMEOUT = 60  # Seconds for which a server may send nothing.


def unpack(spec: WorkerSpec, uri: str, directory: Path) -> None:
    is_shipped = uri.startswith(env_fields.SHIPPED)
    if not is_shipped:
        _avoid_system_proxies()
    try:
        with tempfile.TemporaryFile(dir=directory.parent) as file:
            file.writelines(_from_control(spec, uri) if is_shipped else _from_elsewhere(uri))
            # Code hosts wrap a repository's archive in one directory, which Ray drops too.
            drops_top = not is_shipped
            is_wheel = env_fields.suffix(uri) == ".whl"
            archives.unpack(file, directory, is_wheel=is_wheel, drops_top=drops_top)
    except Exception as error:  # Each storage library has exceptions of its own.
        why = without_credentials(shortages.explain(error, str(directory)))
        raise ValueError(f"Cannot use {env_fields.without_secrets(uri)}: {why}.") from None


def _avoid_system_proxies() -> None:
    """This process is a fork, in which it is unsafe to ask macOS for its proxy settings.

    urllib, and the storage libraries that rely on it, ask only if no variable names any.
    """
    if not any(name.lower().endswith("_proxy") and os.environ[name] for name in os.environ):
        os.environ["no_proxy"] = "*"


def _from_control(spec: WorkerSpec, uri: str) -> Iterator[bytes]:
    digest = hashlib.sha256()
    access = discovery.read_access(spec.node.directory)
    with network.open_socket(access, access.control) as sock:
        control = BlockingConnection(sock)
        for index in itertools.count():
            control.send([ReadPackage(uri, index, token=1)])
            answer = control.receive()
            if not isinstance(answer, Response) or answer.body is None:
                raise ValueError("the cluster does not have it. The job that shipped it has ended")
            if not answer.body:
                break
            digest.update(answer.body)
            yield answer.body
    if digest.hexdigest() not in uri:
        raise ValueError("it was damaged on its way")


def _from_elsewhere(uri: str) -> Iterator[bytes]:
    size = 0
    with _open(uri) as source:
        while block := source.read(_BLOCK):
            if (size := size + len(block)) > archives.SIZE_LIMIT:
                raise ValueError(f"it exceeds the limit of {byte_size(archives.SIZE_LIMIT)}")
            yield block


def _open(uri: str) -> IO[bytes]:
    parts = urllib.parse.urlsplit(uri)
    if parts.scheme == "file":
        return open(urllib.parse.unquote(uri.partition("://")[2]), "rb")
    if parts.scheme in ("http", "https"):
        from urllib.request import Request, urlopen

        login, _, host = parts.netloc.rpartition("@")
        request = Request(parts._replace(netloc=host).geturl())
        if login:
            secret = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {secret}")
        return cast(IO[bytes], urlopen(request, timeout=_READ_TIMEOUT))
    try:
        import fsspec
    except ImportError:
        raise ValueError(f"{parts.scheme}:// needs fsspec. Install it on every node") from None
    return cast(IO[bytes], fsspec.open(uri).open())
