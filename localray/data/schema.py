"""The names and types of a Dataset's columns."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from localray.data import columns


class Schema:
    """The columns of a Dataset. `base_schema` is the same as a pyarrow Schema."""

    def __init__(self, base_schema: pa.Schema, *, data_context: object = None) -> None:
        self.base_schema = base_schema

    @property
    def names(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self.base_schema.names)

    @property
    def types(self) -> list[Any]:
        """The Arrow type of each column, or `object` for values that Arrow has no type for."""
        return [object if columns.is_pickled(kind) else kind for kind in self.base_schema.types]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and (self.names, self.types) == (other.names, other.types)

    def __hash__(self) -> int:
        return hash(tuple(self.names))

    def __repr__(self) -> str:
        rows = [("Column", "Type"), ("------", "----"), *described(self.base_schema).items()]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {kind}" for name, kind in rows)


def described(schema: pa.Schema) -> dict[str, str]:
    def describe(kind: pa.DataType) -> str:
        if isinstance(kind, pa.FixedShapeTensorType):
            return f"tensor(shape={tuple(kind.shape)}, dtype={kind.value_type})"
        return "object" if columns.is_pickled(kind) else str(kind)

    return {field.name: describe(field.type) for field in schema}
