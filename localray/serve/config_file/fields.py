"""Reads YAML into values that know their place, so that a mistake is named by line and field."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import yaml

from localray.core.text import suggestion


class ConfigError(ValueError):
    """A mistake in what was asked for. Nothing has been changed."""


@dataclass(frozen=True)
class Field:
    value: Any
    path: str = ""  # Such as applications[0].name.
    file: str = ""  # Empty for what came from the command line.
    node: yaml.Node | None = None
    line: int = 1

    @property
    def place(self) -> str:
        """The start of a message about this field."""
        path = f", {self.path}" if self.path else ""
        return f"{self.file}, line {self.line}{path}: " if self.file else ""

    def error(self, problem: str) -> ConfigError:
        return ConfigError(self.place + problem)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Whatever is refused inside the block is this field's fault."""
        try:
            yield
        except (TypeError, ValueError, NotImplementedError) as error:
            raise self.error(str(error)) from None

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"Expected text, but got {self.value!r:.80}. Put it in quotes.")
        return self.value

    def entries(self, known: Collection[str] | None = None) -> dict[str, Field]:
        """Return the entries of a mapping. A heading with nothing below it counts as empty."""
        if not isinstance(self.value, dict | None):
            raise self.error(f"Expected lines of `field: value`, but got {self.value!r:.80}.")
        pairs = self.node.value if isinstance(self.node, yaml.MappingNode) else []
        nodes = {key.value: (value, key.start_mark.line + 1) for key, value in pairs}
        entries = {}
        for key, value in (self.value or {}).items():
            node, line = nodes.get(key, (None, self.line))
            path = f"{self.path}.{key}".removeprefix(".")
            entries[key] = field = replace(self, value=value, path=path, node=node, line=line)
            if known is not None and key not in known:
                raise field.error(f"There is no field {key!r} here. {suggestion(str(key), known)}")
        return entries

    def items(self) -> list[Field]:
        if not isinstance(self.value, list | None):
            raise self.error("Expected a list. Begin each of its entries with `- `.")
        values = self.value or []
        nodes = self.node.value if self.node and values else [None] * len(values)
        lines = [node.start_mark.line + 1 if node else self.line for node in nodes]
        return [
            replace(self, value=value, path=f"{self.path}[{index}]", node=node, line=line)
            for index, (value, node, line) in enumerate(zip(values, nodes, lines, strict=True))
        ]


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would let the later of two equal keys win in silence."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = (
                        f"{key.value!r} is given twice. Remove one, or begin an entry with `- `"
                    )
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


# A date stays text, so that a user_config with one is still JSON.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read(file: str) -> Field:
    try:
        with open(file, "rb") as stream:
            loader = _Loader(stream)
            documents = []
            while loader.check_node() and (node := loader.get_node()):
                if (value := loader.construct_document(node)) is not None:
                    documents.append(Field(value, "", file, node, node.start_mark.line + 1))
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        hint = hint or _find_no_break_space(file)
        raise ConfigError(f"{file}, line {line}: Not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"{file} is not plain text. Save it as UTF-8. ({cause})") from None
    if len(documents) > 1:
        raise documents[1].error("A second document begins. Put all applications in one list.")
    return documents[0] if documents else Field(None, "", file)


def _find_no_break_space(file: str) -> str:
    """Look for a no-break space, which text from a web page may have in place of a space."""
    with open(file, encoding="utf-8", errors="replace") as stream:
        for number, line in enumerate(stream, 1):
            if "\xa0" in line:
                return f" Line {number} has a no-break space. Type a plain one in its place."
    return ""
