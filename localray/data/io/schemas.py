"""Gives one schema to files that were written apart."""

from __future__ import annotations

import pyarrow as pa

from localray.data import columns
from localray.data.blocks import Block


def widened(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    """A schema that holds the rows of both."""
    fields = {field.name: field for field in schema}
    for new in other:
        old = fields.setdefault(new.name, new)
        if old.type != new.type:
            try:
                pair = [pa.schema([each.with_type(stored_type(each.type))]) for each in (old, new)]
                fields[new.name] = pa.unify_schemas(pair, promote_options="permissive").field(0)
            except pa.ArrowException:
                raise ValueError(
                    f"its column {new.name!r} holds {new.type}, but that of other files holds "
                    f"{old.type}. Pass schema=pyarrow.schema(...) to convert them to one type."
                ) from None
    return pa.schema(fields.values())


def conformed(block: Block, schema: pa.Schema, *, may_encode: bool) -> Block:
    """The block with exactly these columns and types. A column that it lacks is null."""
    if may_encode:
        kept = {f.name: f for f in block.schema if pa.types.is_dictionary(f.type)}
        schema = pa.schema(
            kept[f.name] if f.name in kept and kept[f.name].type.value_type == f.type else f
            for f in schema
        )
    if block.schema == schema:
        return block
    result = block.select([])
    for field in schema:
        if field.name not in block.column_names:
            result = result.append_column(
                field.with_nullable(True), pa.nulls(len(block), field.type)
            )
            continue
        column = block[field.name]
        try:
            if column.type != field.type and not pa.types.is_dictionary(field.type):
                column = columns.plain(column)  # Arrow cannot cast every dictionary.
            result = result.append_column(field.with_nullable(True), column.cast(field.type))
        except pa.ArrowException as error:
            raise ValueError(
                f"its column {field.name!r} holds {column.type}, which cannot become {field.type} "
                f"({error}). Pass schema=pyarrow.schema(...) with a type that holds all its values."
            ) from None
    return result


def stored_type(kind: pa.DataType) -> pa.DataType:
    """Writers store the same values as views or dictionaries, which Arrow does not unify."""
    if pa.types.is_dictionary(kind):
        return stored_type(kind.value_type)
    return columns.without_views(kind)
