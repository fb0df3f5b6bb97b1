"""An expression is an immutable tree of columns, literals and calls."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from localray.data import blocks, columns
from localray.data.blocks import Block
from localray.data.datatype import DataType
from localray.data.expressions import kernels
from localray.data.expressions.kernels import Value
from localray.data.expressions.namespaces import Datetimes, Lists, Strings, Structs
from localray.data.task import current_task

_OPERATORS: dict[str, Callable[..., Value]] = {
    "+": partial(kernels.binary, "add"),
    "-": partial(kernels.binary, "subtract"),
    "*": partial(kernels.binary, "multiply"),
    "/": partial(kernels.binary, "divide"),
    "**": partial(kernels.binary, "power"),
    "//": kernels.floor_divide,
    "%": kernels.modulo,
    "<": partial(kernels.binary, "less"),
    "<=": partial(kernels.binary, "less_equal"),
    ">": partial(kernels.binary, "greater"),
    ">=": partial(kernels.binary, "greater_equal"),
    "==": partial(kernels.binary, "equal"),
    "!=": partial(kernels.binary, "not_equal"),
    "&": partial(kernels.logical, "and_kleene"),
    "|": partial(kernels.logical, "or_kleene"),
}


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    def apply(self: Expr, other: Any) -> Expr:
        operands = (self, as_expr(other))
        return OperatorExpr(symbol, operands[::-1] if reflected else operands)

    return apply


def _unary(function: str, doc: str, name: str | None = None) -> Callable[[Expr], Expr]:
    def apply(self: Expr) -> Expr:
        return self._call(name or function, getattr(pc, function))

    apply.__name__, apply.__doc__ = name or function, doc
    return apply


class Expr:
    """A value for each row. Build one from `col` and `lit` with Python's operators.

    Combine conditions with `&`, `|` and `~`, since Python's `and`, `or` and `not` cannot be
    redefined. A null operand gives a null, and dividing two integers gives an integer.
    """

    __module__ = "localray.data.expressions"

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __array_ufunc__ = None  # A NumPy number on the left then leaves the operator to us.

    is_null = _unary("is_null", "Whether the value is null. NaN is not.")
    is_not_null = _unary("is_valid", "Whether the value is not null.", "is_not_null")
    is_nan = _unary("is_nan", "Whether the value is NaN.")
    is_inf = _unary("is_inf", "Whether the value is infinite.")
    is_finite = _unary("is_finite", "Whether the value is neither infinite nor NaN.")
    abs = _unary("abs_checked", "The absolute value.", "abs")
    negate = _unary("negate_checked", "The value with the opposite sign.", "negate")
    sign = _unary("sign", "The sign, as -1, 0 or 1.")
    round = _unary("round", "The nearest whole number. Halves go to the even one.")
    floor = _unary("floor", "The value rounded down.")
    ceil = _unary("ceil", "The value rounded up.")
    trunc = _unary("trunc", "The value rounded towards zero.")
    exp = _unary("exp", "The exponential.")
    ln = _unary("ln", "The natural logarithm.")
    log2 = _unary("log2", "The logarithm to base 2.")
    log10 = _unary("log10", "The logarithm to base 10.")
    sin = _unary("sin", "The sine of an angle in radians.")
    cos = _unary("cos", "The cosine of an angle in radians.")
    tan = _unary("tan", "The tangent of an angle in radians.")
    asin = _unary("asin", "The inverse sine, in radians.")
    acos = _unary("acos", "The inverse cosine, in radians.")
    atan = _unary("atan", "The inverse tangent, in radians.")

    def __invert__(self) -> Expr:
        return self._call("not", partial(kernels.logical, "invert"))

    def __neg__(self) -> Expr:
        return self.negate()

    def power(self, exponent: Any) -> Expr:
        """The value raised to `exponent`."""
        return OperatorExpr("**", (self, as_expr(exponent)))

    def is_in(self, values: Iterable[Any] | Expr) -> Expr:
        """Whether the value is among `values`."""
        if isinstance(values, LiteralExpr):
            values = values.value
        if isinstance(values, Expr | builtins.str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"is_in() and not_in() take a list of values, but got {values!r}.")
        candidates = values if isinstance(values, pa.Array) else columns.from_values([*values])
        if not columns.is_native(candidates):
            raise TypeError(
                f"is_in() and not_in() take values of one type, but got {values!r:.80}."
            )
        return self._call("is_in", kernels.is_in, candidates)

    def not_in(self, values: Iterable[Any] | Expr) -> Expr:
        """Whether the value is none of `values`."""
        return ~self.is_in(values)

    def cast(self, target_type: DataType, *, safe: bool = True) -> Expr:
        """The value in another type. If `safe`, one that does not fit is an error."""
        if not isinstance(target_type, DataType | pa.DataType):
            raise TypeError(
                f"cast() takes a DataType, such as DataType.int64(), but got {target_type!r}."
            )
        kind = target_type.to_arrow_dtype() if isinstance(target_type, DataType) else target_type
        return self._call("cast", kernels.cast, kind, safe)

    def alias(self, name: builtins.str) -> Expr:
        """The same value under another name."""
        return AliasExpr(self, name)

    @property
    def name(self) -> builtins.str | None:
        """The name of a column or an alias, and otherwise None."""
        return None

    @property
    def str(self) -> Strings[Expr]:
        """The methods of text, such as `col("name").str.upper()`."""
        return Strings(self._call)

    @property
    def dt(self) -> Datetimes[Expr]:
        """The methods of dates and timestamps, such as `col("time").dt.year()`."""
        return Datetimes(self._call)

    @property
    def list(self) -> Lists[Expr]:
        """The methods of lists, such as `col("tags").list.len()`."""
        return Lists(self._call)

    @property
    def struct(self) -> Structs[Expr]:
        """The methods of structs, such as `col("user").struct["name"]`."""
        return Structs(self._call)

    def to_pyarrow(self) -> pc.Expression:
        """The same as an expression of `pyarrow.compute`, or a TypeError if there is none."""
        raise TypeError(f"{self} has no equivalent among pyarrow's expressions.")

    def structurally_equals(self, other: object) -> bool:
        """Whether both were built in the same way. `==` makes a new expression instead."""
        return _same(self, other)

    def __repr__(self) -> builtins.str:
        return self._shown()

    # What each kind of expression defines

    def _shown(self) -> builtins.str:
        raise NotImplementedError

    def _value(self, block: Block) -> Value:
        raise NotImplementedError

    def _operands(self) -> tuple[Expr, ...]:
        return ()

    def _renamed(self, mapping: Mapping[builtins.str, builtins.str]) -> Expr:
        """The same computation, on columns that have other names."""
        return self

    # What plans use

    def _evaluate(self, block: Block) -> pa.ChunkedArray | pa.Array:
        value = self._value(block)
        return pa.repeat(value, block.num_rows) if isinstance(value, pa.Scalar) else value

    def _columns(self) -> frozenset[builtins.str]:
        return frozenset(part.name for part in self._walk() if isinstance(part, ColumnExpr))

    def _conjuncts(self) -> builtins.list[Expr]:
        """Conditions that all hold exactly where this one does."""
        if isinstance(self, OperatorExpr) and self.symbol == "&":
            return [part for operand in self.operands for part in operand._conjuncts()]
        return [self]

    def _has_udf(self) -> bool:
        return any(isinstance(part, UDFExpr) for part in self._walk())

    def _needs_actors(self) -> bool:
        return any(isinstance(part, UDFExpr) and part.is_stateful for part in self._walk())

    def _walk(self) -> Iterator[Expr]:
        yield self
        for operand in self._operands():
            yield from operand._walk()

    def _call(
        self, name: builtins.str, kernel: Callable[..., Value], /, *args: Any, **kwargs: Any
    ) -> Expr:
        return CallExpr(name, kernel, self, args, kwargs)


@dataclass(frozen=True, eq=False, repr=False)
class ColumnExpr(Expr):
    """What `col` returns."""

    _name: str

    @property
    def name(self) -> str:
        """The column's name."""
        return self._name

    def to_pyarrow(self) -> pc.Expression:
        """The field of this name."""
        return pc.field(self._name)

    def _shown(self) -> str:
        return f"col({self._name!r})"

    def _value(self, block: Block) -> Value:
        blocks.require([self._name], block.column_names)
        return block[self._name]

    def _renamed(self, mapping: Mapping[str, str]) -> Expr:
        return ColumnExpr(mapping.get(self._name, self._name))


@dataclass(frozen=True, eq=False, repr=False)
class LiteralExpr(Expr):
    """What `lit` returns."""

    value: Any

    def to_pyarrow(self) -> pc.Expression:
        """The value as a scalar."""
        if not isinstance(value := self._value(blocks.EMPTY), pa.Scalar):
            return super().to_pyarrow()
        return pc.scalar(value)

    def _shown(self) -> str:
        return _short(self.value)

    def _value(self, block: Block) -> Value:
        if isinstance(self.value, pa.Scalar):
            return self.value
        one = columns.from_values([self.value])
        return one[0] if columns.is_native(one) else one.take(np.zeros(block.num_rows, np.int64))


@dataclass(frozen=True, eq=False, repr=False)
class OperatorExpr(Expr):
    symbol: str
    operands: tuple[Expr, ...]

    def to_pyarrow(self) -> pc.Expression:
        if self.symbol in ("%", "//"):  # What they compute depends on the types.
            return super().to_pyarrow()
        return _OPERATORS[self.symbol](*(operand.to_pyarrow() for operand in self.operands))

    def _shown(self) -> str:
        shown = (f"({part})" if isinstance(part, OperatorExpr) else part for part in self.operands)
        return f" {self.symbol} ".join(map(str, shown))

    def _value(self, block: Block) -> Value:
        values = [_plain(operand._value(block)) for operand in self.operands]
        return _apply(self, _OPERATORS[self.symbol], values)

    def _operands(self) -> tuple[Expr, ...]:
        return self.operands

    def _renamed(self, mapping: Mapping[str, str]) -> Expr:
        return replace(self, operands=tuple(part._renamed(mapping) for part in self.operands))


@dataclass(frozen=True, eq=False, repr=False)
class CallExpr(Expr):
    """A kernel of one operand. Its other arguments are constants."""

    method: str
    kernel: Callable[..., Value] = field(compare=False)  # The method's name determines it.
    operand: Expr
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def to_pyarrow(self) -> pc.Expression:
        if self.method.startswith("list."):
            return super().to_pyarrow()
        return self.kernel(self.operand.to_pyarrow(), *self.args, **self.kwargs)

    def _shown(self) -> str:
        operand = f"({self.operand})" if isinstance(self.operand, OperatorExpr) else self.operand
        if self.method == "not":
            return f"~{operand}"
        return f"{operand}.{self.method}({_arguments(self.args, self.kwargs)})"

    def _value(self, block: Block) -> Value:
        value = _plain(self.operand._value(block))
        return _apply(self, lambda value: self.kernel(value, *self.args, **self.kwargs), [value])

    def _operands(self) -> tuple[Expr, ...]:
        return (self.operand,)

    def _renamed(self, mapping: Mapping[str, str]) -> Expr:
        return replace(self, operand=self.operand._renamed(mapping))


@dataclass(frozen=True, eq=False, repr=False)
class UDFExpr(Expr):
    """What a function under `udf` returns when it is called."""

    data_type: DataType
    fn: Callable[..., Any]
    args: tuple[Expr, ...]
    kwargs: dict[str, Expr]
    is_stateful: bool = False

    def _shown(self) -> str:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return f"{name}({_arguments(self.args, self.kwargs)})"

    def _value(self, block: Block) -> Value:
        if not block.num_rows:
            try:
                return pa.array([], self.data_type.to_arrow_dtype())
            except TypeError:
                return pa.nulls(0)

        def argument(expr: Expr) -> Any:
            return expr.value if isinstance(expr, LiteralExpr) else _plain(expr._evaluate(block))

        keywords = {name: argument(expr) for name, expr in self.kwargs.items()}
        result = self.fn(*map(argument, self.args), **keywords)
        if hasattr(result, "iloc"):
            result = columns.from_series(result)
        elif isinstance(result, list) or (hasattr(result, "ndim") and result.ndim):
            result = columns.from_values(result)
        if not isinstance(result, pa.Array | pa.ChunkedArray):
            raise TypeError(
                f"{self} must return an Arrow array, a NumPy array or a pandas Series, but "
                f"returned {type(result).__name__}."
            )
        if len(result) != block.num_rows:
            raise ValueError(f"{self} returned {len(result)} values for {block.num_rows} rows.")
        return result

    def _operands(self) -> tuple[Expr, ...]:
        return (*self.args, *self.kwargs.values())

    def _renamed(self, mapping: Mapping[str, str]) -> Expr:
        keywords = {name: expr._renamed(mapping) for name, expr in self.kwargs.items()}
        return replace(self, args=tuple(e._renamed(mapping) for e in self.args), kwargs=keywords)


@dataclass(frozen=True, eq=False, repr=False)
class AliasExpr(Expr):
    """What `Expr.alias` returns."""

    expr: Expr
    _name: str

    @property
    def name(self) -> str:
        """The alias."""
        return self._name

    def to_pyarrow(self) -> pc.Expression:
        """That of the expression under the alias."""
        return self.expr.to_pyarrow()

    def _shown(self) -> str:
        return f"({self.expr}).alias({self._name!r})"

    def _value(self, block: Block) -> Value:
        return self.expr._value(block)

    def _operands(self) -> tuple[Expr, ...]:
        return (self.expr,)

    def _renamed(self, mapping: Mapping[str, str]) -> Expr:
        return replace(self, expr=self.expr._renamed(mapping))


@dataclass(frozen=True, eq=False, repr=False)
class StarExpr(Expr):
    """What `star` returns."""

    def _shown(self) -> str:
        return "star()"

    def _value(self, block: Block) -> Value:
        raise TypeError("star() stands for all columns, so it has no value. Name one with col().")


def col(name: str) -> ColumnExpr:
    """The column of this name."""
    if not isinstance(name, str):
        raise TypeError(f"col() takes the name of a column, but got {name!r}.")
    return ColumnExpr(name)


def lit(value: Any) -> LiteralExpr:
    """The same value for every row. An operand that is no expression is taken as one."""
    return LiteralExpr(value)


def star() -> StarExpr:
    """All columns of the input, in a list of columns."""
    return StarExpr()


def as_expr(value: Any) -> Expr:
    return value if isinstance(value, Expr) else LiteralExpr(value)


def _plain(value: Value) -> Value:
    if isinstance(value, pa.Scalar):
        return value
    return columns.plain(pa.chunked_array([value]) if isinstance(value, pa.Array) else value)


def _apply(expr: Expr, kernel: Callable[..., Value], values: list[Value]) -> Value:
    try:
        return kernel(*values)
    except pa.ArrowNotImplementedError:
        if all(pa.types.is_null(value.type) for value in values):
            return values[0]  # A block whose column holds only nulls does not know its type.
        kinds = " and ".join(str(value.type) for value in values)
        describe = current_task().describe_input
        raise TypeError(
            f"{expr} cannot be computed from {kinds}. Use cast() first."
            + (f" {describe()}" if describe else "")
        ) from None
    except pa.ArrowInvalid as error:
        raise ValueError(f"{expr} cannot be computed: {error}") from None


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Expr):
        names = [each.name for each in fields(one) if each.compare]  # type: ignore[arg-type]
        return all(_same(getattr(one, name), getattr(other, name)) for name in names)
    if isinstance(one, dict):
        return _same(sorted(one.items()), sorted(other.items()))
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(_same, one, other))
    return one is other or (one == other) is True


def _arguments(args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
    keywords = (f"{name}={_short(value)}" for name, value in kwargs.items())
    return ", ".join([*map(_short, args), *keywords])


def _short(value: Any) -> str:
    if isinstance(value, Expr | pa.DataType):
        return str(value)
    shown = " ".join(repr(value[:20].to_pylist() if isinstance(value, pa.Array) else value).split())
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
