"""The archives in which code travels. Unpacking one writes nothing outside its directory."""

import io
import os
import shutil
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from localray.core.text import byte_size, printable

SIZE_LIMIT = 512 * 2**20  # Of an archive's files together.

_LARGEST_SHOWN = 5
_TAR_SIGNATURES = (b"\x1f\x8b", b"\xfd7zXZ\0")  # Those of gzip and xz.


def pack(files: Mapping[str, Path]) -> bytes:
    """The same names, contents and executable bits always give the same bytes."""
    statuses = {name: path.stat() for name, path in sorted(files.items())}
    _check_size({name: s.st_size for name, s in statuses.items() if stat.S_ISREG(s.st_mode)})
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, status in statuses.items():
            if printable(name) != name:
                raise ValueError(f"the name {name!r} is not UTF-8. Rename or exclude it")
            if stat.S_ISDIR(status.st_mode):
                archive.writestr(zipfile.ZipInfo(name + "/"), b"")
                continue
            member = zipfile.ZipInfo(name)
            member.external_attr = (stat.S_IFREG | _permissions(status.st_mode)) << 16
            with open(files[name], "rb") as source, archive.open(member, "w") as target:
                shutil.copyfileobj(source, target)
    return packed.getvalue()


def read(path: Path) -> bytes:
    """An archive that someone else has made, as a zip file, if it is fit to unpack."""
    _check_size({path.name: path.stat().st_size})
    with open(path, "rb") as file:
        data = _as_zip(file).read()
    with _open(io.BytesIO(data)) as archive:
        _members(archive)
    return data


def unpack(file: IO[bytes], root: Path, *, is_wheel: bool, drops_top: bool) -> None:
    """`root` is empty. With `drops_top`, a directory that holds all the rest becomes `root`."""
    with _open(_as_zip(file)) as archive:
        members = _members(archive)
        if is_wheel:
            members = {_as_installed(name): member for name, member in members.items()}
        elif drops_top:
            members = _without_top(members)
        # Directories first and links last, so that nothing is ever made through a link.
        for name, member in members.items():
            (root / (name if member.is_dir() else name.parent)).mkdir(parents=True, exist_ok=True)
        links = {name: member for name, member in members.items() if _is_link(member)}
        for name, member in members.items():
            if not member.is_dir() and name not in links:
                with archive.open(member) as source, open(root / name, "xb") as target:
                    shutil.copyfileobj(source, target)
                (root / name).chmod(_permissions(member.external_attr >> 16))
        for name, member in links.items():
            (root / name).symlink_to(os.fsdecode(archive.read(member)))
    for name in links:  # Only now is it known where a chain of them ends.
        if not Path(os.path.realpath(root / name)).is_relative_to(os.path.realpath(root)):
            raise _escape(str(name))


def _as_zip(file: IO[bytes]) -> IO[bytes]:
    """A compressed tar file is made into a zip file, so that one set of checks covers both."""
    file.seek(0)
    is_tar = file.read(6).startswith(_TAR_SIGNATURES)
    file.seek(0)
    if not is_tar:
        return file
    import lzma
    import tarfile
    import zlib

    packed, sizes, total = io.BytesIO(), {}, 0
    try:
        with tarfile.open(fileobj=file) as tar, zipfile.ZipFile(packed, "w") as archive:
            for entry in tar:
                member = zipfile.ZipInfo(entry.name + "/" * entry.isdir())
                kind = stat.S_IFLNK if entry.issym() else stat.S_IFREG
                member.external_attr = (kind | _permissions(entry.mode)) << 16
                if entry.isdir() or entry.issym():
                    archive.writestr(member, entry.linkname)
                elif source := tar.extractfile(entry):  # A device or a pipe has no contents.
                    original = tar.getmember(entry.linkname) if entry.islnk() else entry
                    sizes[entry.name] = original.size
                    if (total := total + sizes[entry.name]) > SIZE_LIMIT:
                        _check_size(sizes)
                    with archive.open(member, "w") as target:
                        shutil.copyfileobj(source, target)
    except (tarfile.TarError, EOFError, KeyError, lzma.LZMAError, zlib.error):
        raise ValueError("it is not a tar archive, or is cut short") from None
    packed.seek(0)
    return packed


def _open(file: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise ValueError("it is not a zip archive, or is cut short") from None


def _members(archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    members = {PurePosixPath(member.filename): member for member in archive.infolist()}
    _check_size({member.filename: member.file_size for member in members.values()})
    for name, member in members.items():
        if name.is_absolute() or ".." in name.parts:
            raise _escape(member.filename)
        if member.flag_bits & 1:
            raise ValueError("it is encrypted. Make the archive without a password")
        if _is_link(member):
            target = os.path.normpath(name.parent / os.fsdecode(archive.read(member)))
            if target.split("/")[0] in ("", ".."):
                raise _escape(member.filename)
    # macOS adds a directory of metadata, which would pass for a second one at the top.
    return {n: member for n, member in members.items() if n.parts and n.parts[0] != "__MACOSX"}


def _without_top(
    members: dict[PurePosixPath, zipfile.ZipInfo],
) -> dict[PurePosixPath, zipfile.ZipInfo]:
    tops = {name.parts[0] for name in members}
    if len(tops) > 1 or any(len(n.parts) == 1 and not m.is_dir() for n, m in members.items()):
        return members
    return {PurePosixPath(*name.parts[1:]): member for name, member in members.items()}


def _as_installed(name: PurePosixPath) -> PurePosixPath:
    """A wheel may keep modules in NAME.data/purelib or NAME.data/platlib."""
    top, *rest = name.parts
    is_library = top.endswith(".data") and rest[:1] in (["purelib"], ["platlib"])
    return PurePosixPath(*rest[1:]) if is_library else name


def _is_link(member: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(member.external_attr >> 16)


def _permissions(mode: int) -> int:
    return 0o755 if mode & stat.S_IXUSR else 0o644


def _escape(name: str) -> ValueError:
    return ValueError(f"its entry {name!r} leads outside the archive. Make it again without that")


def _check_size(sizes: Mapping[str, int]) -> None:
    if (total := sum(sizes.values())) > SIZE_LIMIT:
        names = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LARGEST_SHOWN]
        largest = ", ".join(f"{name} ({byte_size(sizes[name])})" for name in names)
        raise ValueError(
            f"its {byte_size(total)} exceed the limit of {byte_size(SIZE_LIMIT)}. The largest "
            f"files are {largest}. Leave data out of it: for a directory, use 'excludes'"
        )
