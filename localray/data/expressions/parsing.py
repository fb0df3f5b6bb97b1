"""Conditions written as text, such as `filter(expr="age > 30 and city in ['Oslo', 'Bern']")`.

The text is parsed as Python, and is never run.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from localray.data.expressions.tree import Expr, LiteralExpr, col, lit

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.And: operator.and_,
    ast.BitAnd: operator.and_,
    ast.Or: operator.or_,
    ast.BitOr: operator.or_,
    ast.Not: operator.invert,
    ast.Invert: operator.invert,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: Expr.is_in,
    ast.NotIn: Expr.not_in,
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "is_null": Expr.is_null,
    "is_valid": Expr.is_not_null,
    "is_nan": Expr.is_nan,
    "is_in": Expr.is_in,
}


def _parse(text: str) -> Expr:
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError as error:
        raise ValueError(
            f"Invalid syntax in the expression {text!r}: {error.msg}. It is written as in Python, "
            "such as \"age > 30 and city == 'Oslo'\"."
        ) from None
    return _convert(tree.body)


def _convert(node: ast.expr) -> Expr:
    try:
        return lit(ast.literal_eval(node))
    except ValueError:
        pass
    match node:
        case ast.Name() | ast.Attribute() if all(
            map(str.isidentifier, ast.unparse(node).split("."))
        ):
            return col(ast.unparse(node))
        case ast.BoolOp(op, values):
            return reduce(_OPERATORS[type(op)], map(_convert, values))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _combine(op, _convert(left), _convert(right))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _combine(op, _convert(operand))
        case ast.Compare(left, ops, comparators):
            operands = [_convert(left), *map(_convert, comparators)]
            return reduce(operator.and_, map(_combine, ops, operands, operands[1:]))
        case ast.Call(ast.Name(name), args, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(_convert, args))
    raise ValueError(
        f"{ast.unparse(node)!r} cannot be part of an expression that is given as text. Build the "
        "condition with col() from localray.data.expressions, or give filter() a function."
    )


def _combine(op: ast.AST, *operands: Expr) -> Expr:
    if isinstance(op, ast.Is | ast.IsNot):
        value, other = operands
        if not isinstance(other, LiteralExpr) or other.value is not None:
            raise ValueError(f"`is` compares only with None, but got {other}. Use == instead.")
        return value.is_null() if isinstance(op, ast.Is) else value.is_not_null()
    combined: Expr = _OPERATORS[type(op)](*operands)
    return combined
