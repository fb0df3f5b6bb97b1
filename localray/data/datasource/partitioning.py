"""Columns that are kept in the names of directories, as in `year=2024/month=1/`."""

from __future__ import annotations

import enum
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from localray.data.io.paths import Locator

HIVE_DEFAULT_PARTITION = "__HIVE_DEFAULT_PARTITION__"  # Hive's and Arrow's name for null.


class PartitionStyle(str, enum.Enum):
    """Whether a directory's name is `key=value`, or the value alone."""

    HIVE = "hive"
    DIRECTORY = "dir"


@dataclass
class Partitioning:
    """Says how the directories below `base_dir` stand for columns.

    The style "dir" needs `field_names`. A value is text, unless `field_types` maps its name to
    int, float or bool. The value `null_fallback`, by default Hive's, is read as None.
    """

    style: PartitionStyle
    base_dir: str | None = None
    field_names: list[str] | None = None
    field_types: dict[str, type] | None = None
    filesystem: Any = None
    null_fallback: str | None = None

    def __post_init__(self) -> None:
        if self.style not in list(PartitionStyle):
            raise ValueError(f"A partitioning's style is 'hive' or 'dir', but got {self.style!r}.")
        self.style = PartitionStyle(self.style)
        self.base_dir = self.base_dir or ""
        self.field_types = self.field_types or {}
        if self.style is PartitionStyle.DIRECTORY and not self.field_names:
            raise ValueError("The partitioning 'dir' needs field_names, one for each level.")
        for name, kind in self.field_types.items():
            if kind not in (int, float, str, bool):
                raise ValueError(f"The type of {name!r} must be int, float, str or bool: {kind!r}.")
        base = self.base_dir and Locator(self.filesystem).locate(self.base_dir)[1]
        self.normalized_base_dir = base and f"{base.rstrip('/')}/"


class PathPartitionParser:
    """Called with the path of a file, it returns the values that its directories stand for."""

    def __init__(self, partitioning: Partitioning) -> None:
        self.scheme = partitioning

    @staticmethod
    def of(
        style: PartitionStyle = PartitionStyle.HIVE,
        base_dir: str | None = None,
        field_names: list[str] | None = None,
        field_types: dict[str, type] | None = None,
        filesystem: Any = None,
    ) -> PathPartitionParser:
        """A parser for the `Partitioning` with these arguments."""
        return PathPartitionParser(
            Partitioning(style, base_dir, field_names, field_types, filesystem)
        )

    def __call__(self, path: str) -> dict[str, Any]:
        scheme = self.scheme
        if not path.startswith(scheme.normalized_base_dir):
            return {}
        names = list(filter(None, path.removeprefix(scheme.normalized_base_dir).split("/")[:-1]))
        expected = list(scheme.field_names or ())
        if scheme.style is PartitionStyle.HIVE:
            pairs = (name.split("=") for name in names if name.count("=") == 1)
            texts = {urllib.parse.unquote(key): text for key, text in pairs if key}
            fits = not expected or list(texts) == expected
        else:
            texts = dict(zip(expected, names, strict=False))
            fits = len(names) == len(expected)
        if texts and not fits:
            raise ValueError(
                f"The directories {names} of {path} do not match field_names={expected}. Set "
                "base_dir to the directory above the first level."
            )
        # A level without a name is one that the user has chosen to pass over.
        return {key: self._value(key, text, path) for key, text in texts.items() if key}

    def _value(self, key: str, text: str, path: str) -> Any:
        if self.scheme.style is PartitionStyle.HIVE:
            if text == (self.scheme.null_fallback or HIVE_DEFAULT_PARTITION):
                return None
            text = urllib.parse.unquote(text)
        kind = (self.scheme.field_types or {}).get(key, str)
        try:
            return {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise ValueError(
                f"field_types says that {key!r} is {kind.__name__}, but in {path} it is {text!r}."
            ) from None


class PathPartitionFilter:
    """Keeps the files for whose partition values, as a dict, `filter_fn` returns true."""

    def __init__(
        self,
        path_partition_parser: PathPartitionParser,
        filter_fn: Callable[[dict[str, Any]], bool],
    ) -> None:
        self.parser = path_partition_parser
        self._keeps = filter_fn

    @staticmethod
    def of(
        filter_fn: Callable[[dict[str, Any]], bool],
        style: PartitionStyle = PartitionStyle.HIVE,
        base_dir: str | None = None,
        field_names: list[str] | None = None,
        field_types: dict[str, type] | None = None,
        filesystem: Any = None,
        null_fallback: str | None = None,
    ) -> PathPartitionFilter:
        """A filter for the `Partitioning` with these arguments."""
        scheme = Partitioning(style, base_dir, field_names, field_types, filesystem, null_fallback)
        return PathPartitionFilter(PathPartitionParser(scheme), filter_fn)

    def apply(self, path: str) -> bool:
        """Whether to read the file."""
        return bool(self._keeps(self.parser(path)))

    def __call__(self, paths: list[str]) -> list[str]:
        return list(filter(self.apply, paths))
