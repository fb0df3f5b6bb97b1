"""The logical plan: a tree of immutable nodes, each of which can rewrite and lower itself."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import pyarrow as pa

from localray.data.expressions import Expr
from localray.data.flow import Flow


@dataclass(frozen=True, eq=False)
class Node:
    """Its inputs are the fields that hold a Node or a tuple of them. A source has none."""

    @property
    def inputs(self) -> tuple[Node, ...]:
        held = self._input_fields().values()
        return tuple(node for it in held for node in (it if isinstance(it, tuple) else [it]))

    def with_inputs(self, *inputs: Node) -> Node:
        if inputs == self.inputs:
            return self
        new = iter(inputs)
        changes: dict[str, Any] = {
            name: tuple(next(new) for _ in old) if isinstance(old, tuple) else next(new)
            for name, old in self._input_fields().items()
        }
        return replace(self, **changes)

    def __str__(self) -> str:
        return type(self).__name__

    # What is known without running anything. None is unknown.

    def schema(self) -> pa.Schema | None:
        return None

    def likely_schema(self) -> pa.Schema | None:
        """Only for showing, since later rows may widen a type. A source may read a little."""
        return self.schema()

    def names(self) -> list[str] | None:
        return None if (schema := self.schema()) is None else list(schema.names)

    def num_rows(self) -> int | None:
        """It must be exact."""
        return None

    def size_bytes(self) -> int | None:
        """An estimate of the size in memory."""
        sizes = [node.size_bytes() for node in self.inputs]
        return sum(size or 0 for size in sizes) if sizes and None not in sizes else None

    def num_blocks(self) -> int | None:
        return None

    def input_files(self) -> list[str]:
        return list(dict.fromkeys(path for node in self.inputs for path in node.input_files()))

    # What the optimizer offers. Each default declines.

    def push_filter(self, predicate: Expr) -> Node | None:
        """A node that gives exactly the rows that match."""
        return None

    def push_limit(self, rows: int) -> Node | None:
        """A node that gives at least the first `rows` rows. The limit stays above it."""
        return None

    def push_columns(self, wanted: frozenset[str] | None) -> Node:
        """A node that gives at least those of the wanted columns that it has. None is all."""
        return self.with_inputs(*(node.push_columns(None) for node in self.inputs))

    def encoded(self) -> Node:
        """A node whose text may come as dictionaries, for a step that would hide or undo that."""
        return self

    def lower(self) -> Flow:
        """The physical plan. It starts nothing."""
        raise NotImplementedError

    def _input_fields(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: value
            for name, value in values.items()
            if isinstance(value[0] if type(value) is tuple and value else value, Node)
        }


@dataclass(frozen=True, eq=False)
class Unary(Node):
    input: Node


@dataclass(frozen=True, eq=False)
class _Described(Node):
    described: pa.Schema

    def schema(self) -> pa.Schema:
        return self.described


def preview(node: Node) -> pa.Schema | None:
    """The likely schema of a plan, unless a user's function hides it."""
    schemas = [preview(each) for each in node.inputs]
    if any(schema is None for schema in schemas):
        return None
    return node.with_inputs(*map(_Described, schemas)).likely_schema()
