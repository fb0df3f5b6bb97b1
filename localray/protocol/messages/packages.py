"""Packages: the archives of `working_dir` and `py_modules`. A URI has its archive's hash."""

from localray.protocol.messages.base import Request


class HoldPackage(Request[bool]):
    """Driver to control: keep it while my job lasts. The answer says whether all of it is there."""

    uri: str


class ReleasePackage(Request[None]):
    """Driver to control: my job goes on, but has no more use for it."""

    uri: str


class WritePackage(Request[None]):
    """Driver to control, for a package that it holds."""

    uri: str
    index: int
    count: int
    chunk: bytes


class ReadPackage(Request[bytes | None]):
    """Anyone to control. The answer is empty past the last chunk, and None with no such package."""

    uri: str
    index: int
