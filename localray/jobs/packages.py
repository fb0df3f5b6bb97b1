"""The archives that clients have uploaded.

They wait on disk, so a long queue takes no memory. Control has one only while a job runs with it.
"""

from __future__ import annotations

import hashlib
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from localray.client.client import Client
from localray.core.clock import now
from localray.core.text import byte_size
from localray.job_submission.channels import CHUNK, RequestError
from localray.protocol.messages import HoldPackage, ReleasePackage, WritePackage
from localray.shipping import archives, env_fields

_SCHEMES = ("gcs://", env_fields.SHIPPED)  # Those of Ray's client, and of ours.
_KEPT_UNUSED = 600  # Seconds.
_TOTAL_LIMIT = 8 * 2**30


@dataclass(eq=False)
class Package:
    path: Path
    size: int
    uri: str = ""  # Control's name for it, which has its hash. It is empty during the upload.
    used: float = field(default_factory=now)
    jobs: int = 0  # The unfinished jobs that need it.
    attempts: int = 0  # Control holds it while there are any.
    delivering: threading.Lock = field(default_factory=threading.Lock)


class Packages:
    def __init__(self, directory: Path, client: Client) -> None:
        shutil.rmtree(directory, ignore_errors=True)  # An earlier job server may have left it.
        directory.mkdir()
        self._directory = directory
        self._client = client
        self._lock = threading.Lock()
        self._all: set[Package] = set()
        self._named: dict[str, Package] = {}  # By the client's URI, or by the id of its upload.

    def has(self, uri: str) -> bool:
        """A client asks this just before it submits, so the package's time starts anew."""
        with self._lock:
            if package := self._named.get(uri):
                package.used = now()
            return package is not None

    def write(self, uri: str, upload: str, offset: int, size: int, chunk: bytes) -> None:
        """The last chunk makes the package available, if it is fit to unpack."""
        if size > archives.SIZE_LIMIT:
            raise RequestError(
                413,
                f"The archive has {byte_size(size)}, and the limit is "
                f"{byte_size(archives.SIZE_LIMIT)}. Leave data out of it with 'excludes'.",
            )
        if not (uri.startswith(_SCHEMES) and 0 <= offset <= size - len(chunk)):
            raise ValueError(f"{uri} is no package's URI, or its upload is longer than it said.")
        name = f"upload {upload}"
        with self._lock:
            if name not in self._named and not offset:
                self._named[name] = self._create(size)
            if not (package := self._named.get(name)):
                raise ValueError(f"The upload of {uri} was interrupted. Submit the job again.")
            package.used = now()
        with package.delivering:
            if package.uri:
                return  # The last chunk has come again.
            try:
                with open(package.path, "r+b") as file:
                    file.seek(offset)
                    file.write(chunk)
                if offset + len(chunk) < size:
                    return
                _finish(uri, package)
            except BaseException:
                with self._lock:
                    self._remove(package)
                raise
        with self._lock:
            self._named[uri] = package

    def pin(self, env: dict[str, Any]) -> tuple[dict[str, Any], list[Package]]:
        """Keep what an environment names. The one that comes back has control's URIs."""
        packages: list[Package] = []

        def resolve(source: str) -> str:
            if not env_fields.is_uri(source):
                raise ValueError(
                    f"runtime_env has the path {source!r}, but the server cannot read a client's "
                    "files. Upload an archive, or use JobSubmissionClient, which does."
                )
            if not source.startswith(_SCHEMES):
                return source
            if source not in self._named:
                raise ValueError(f"This cluster has no {source}. Give the path it was made from.")
            packages.append(self._named[source])
            return packages[-1].uri

        env = dict(env)
        with self._lock:
            if "working_dir" in env:
                env["working_dir"] = resolve(env["working_dir"])
            if "py_modules" in env:
                env["py_modules"] = list(map(resolve, env["py_modules"]))
            for package in packages:
                package.jobs += 1
        return env, packages

    def unpin(self, packages: list[Package]) -> None:
        with self._lock:
            for package in packages:
                package.jobs, package.used = package.jobs - 1, now()

    @contextmanager
    def delivered(self, package: Package) -> Iterator[None]:
        """Have control hold it meanwhile."""
        ask = self._client.control.ask
        with self._lock:
            package.attempts += 1
        try:
            with package.delivering:
                if not ask(HoldPackage(package.uri)):
                    count = -(-package.path.stat().st_size // CHUNK)
                    with open(package.path, "rb") as file:
                        for index in range(count):
                            ask(WritePackage(package.uri, index, count, file.read(CHUNK)))
            yield
        finally:
            with self._lock:
                package.attempts -= 1
                # Two uploads with the same contents are one package to control.
                if not any(it.attempts for it in self._all if it.uri == package.uri):
                    ask(ReleasePackage(package.uri))

    def expire(self) -> None:
        with self._lock:
            for package in list(self._all):
                if not package.jobs and now() - package.used > _KEPT_UNUSED:
                    self._remove(package)

    def _create(self, size: int) -> Package:
        if size + sum(package.size for package in self._all) > _TOTAL_LIMIT:
            raise RequestError(
                507,
                f"The uploads of recent and unfinished jobs fill {byte_size(_TOTAL_LIMIT)}. Each "
                f"is deleted {_KEPT_UNUSED // 60} minutes after its last job. Submit this later.",
            )
        with tempfile.NamedTemporaryFile(dir=self._directory, delete=False) as file:
            package = Package(Path(file.name), size)
        self._all.add(package)
        return package

    def _remove(self, package: Package) -> None:
        self._all.discard(package)
        self._named = {name: other for name, other in self._named.items() if other is not package}
        package.path.unlink(missing_ok=True)


def _finish(uri: str, package: Package) -> None:
    try:
        archive = archives.read(package.path)
    except OSError:
        raise
    except Exception as error:  # A damaged archive can make `zipfile` raise nearly anything.
        raise ValueError(f"Cannot use {uri}: {error}.") from None
    package.path.write_bytes(archive)  # A tar file has become a zip file.
    suffix = ".whl" if uri.endswith(".whl") else ".zip"
    package.size = len(archive)
    package.uri = env_fields.SHIPPED + hashlib.sha256(archive).hexdigest() + suffix
