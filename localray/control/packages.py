"""Keeps the packages of runtime environments, for as long as a job or an actor holds them."""

from functools import partial

from localray.control.records import Job
from localray.control.references import ReferenceTable
from localray.protocol.messages import WritePackage


class _Package:
    def __init__(self) -> None:
        # Several drivers may write at once. The URI contains the hash, so their chunks are equal.
        self.chunks: dict[int, bytes] = {}
        self.is_complete = False


class Packages:
    def __init__(self, references: ReferenceTable) -> None:
        self._references = references  # This counts a package's holders, with its URI as the id.
        self._packages: dict[str, _Package] = {}

    def hold(self, job: Job, uri: str) -> bool:
        if uri in self._packages:
            self._references.hold(job, (uri.encode(),))
        else:
            self._packages[uri] = _Package()
            self._references.add(uri.encode(), job, partial(self._free, uri))
        return self._packages[uri].is_complete

    def release(self, job: Job, uri: str) -> None:
        self._references.release(job, uri.encode())

    def write(self, message: WritePackage) -> None:
        if package := self._packages.get(message.uri):
            package.chunks[message.index] = message.chunk
            package.is_complete = len(package.chunks) == message.count

    def read(self, uri: str, index: int) -> bytes | None:
        package = self._packages.get(uri)
        return package.chunks.get(index, b"") if package and package.is_complete else None

    def _free(self, uri: str) -> None:
        del self._packages[uri]
