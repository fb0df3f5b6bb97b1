"""Expressions over columns, which run in Arrow's kernels and can be pushed into a reader.

>>> ds.with_column("total", col("price") * col("count")).filter(expr=col("total") > 100)
"""

from localray.data.expressions.functions import udf
from localray.data.expressions.parsing import _parse as _parse
from localray.data.expressions.tree import (
    AliasExpr,
    ColumnExpr,
    Expr,
    LiteralExpr,
    StarExpr,
    UDFExpr,
    col,
    lit,
    star,
)

__all__ = [
    "AliasExpr",
    "ColumnExpr",
    "Expr",
    "LiteralExpr",
    "StarExpr",
    "UDFExpr",
    "col",
    "lit",
    "star",
    "udf",
]
