"""Which files of a directory are shipped."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

_DEFAULT_EXCLUDES = "RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES"
_IGNORE_GITIGNORE = "RAY_RUNTIME_ENV_IGNORE_GITIGNORE"

_Rules = Sequence[tuple[Path, GitIgnoreSpec]]  # Each with its directory. The first match decides.


def of_working_dir(root: Path, excludes: Sequence[str]) -> dict[str, Path]:
    defaults = os.environ.get(_DEFAULT_EXCLUDES, ".git,.venv,venv,__pycache__").split(",")
    paths = _select(root, [*map(str.strip, defaults), *excludes])
    return {str(path.relative_to(root)): path for path in paths}


def of_package(root: Path, excludes: Sequence[str]) -> dict[str, Path]:
    paths = [root, *_select(root, [".git", "__pycache__", *excludes])]
    return {str(path.relative_to(root.parent)): path for path in paths}


def _select(root: Path, excludes: Sequence[str]) -> Iterator[Path]:
    given = (root, GitIgnoreSpec.from_lines(excludes))
    ignore_files = [".rayignore"] + [".gitignore"] * (os.environ.get(_IGNORE_GITIGNORE) != "1")

    def walk(directory: Path, inherited: _Rules, ancestors: frozenset[Path]) -> Iterator[Path]:
        """Links are followed, but for one that leads back to where the walk has come from."""
        found = [directory / name for name in ignore_files if (directory / name).is_file()]
        rules = [*((directory, _read(file)) for file in found), *inherited]
        for path in directory.iterdir():
            if _is_excluded(path, [given, *rules]):
                continue
            if path.is_file():  # Not a socket, a pipe or a broken link.
                yield path
            elif path.is_dir() and (real := path.resolve()) not in ancestors:
                yield path
                yield from walk(path, rules, ancestors | {real})

    return walk(root, (), frozenset({root.resolve(), *root.resolve().parents}))


def _read(file: Path) -> GitIgnoreSpec:
    lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, so people's files have them."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_excluded(path: Path, rules: _Rules) -> bool:
    slash = "/" if os.path.isdir(path) else ""
    for base, spec in rules:
        if (verdict := spec.check_file(f"{path.relative_to(base)}{slash}").include) is not None:
            return verdict
    return False
