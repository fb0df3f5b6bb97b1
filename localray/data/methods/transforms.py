"""The methods that add a step which handles each block by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from localray.data import blocks, nodes, steps
from localray.data.checks import check_count, check_optional_count
from localray.data.compute import ActorPoolStrategy, Compute, Concurrency, Strategy
from localray.data.expressions import Expr, StarExpr, _parse
from localray.data.methods.base import DatasetBase
from localray.data.seeds import RandomSeedConfig, Seeds
from localray.data.steps import Step
from localray.data.user_code import UserCode

if TYPE_CHECKING:
    from typing_extensions import Self


class TransformMethods(DatasetBase):
    def map(
        self,
        fn: Callable[..., Any],
        *,
        compute: Strategy | None = None,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        concurrency: Concurrency = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Replace each row with the dict that `fn` returns for it.

        A function runs as tasks, and a callable class on a pool of actors. `ray_remote_args` are
        their options, such as `num_gpus`. Either may be async.
        """
        code = UserCode(fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs)
        where = Compute.of(fn, compute, concurrency, ray_remote_args)
        return self._then(Step("map", code, where, steps.map_rows, keeps_rows=True))

    def flat_map(
        self,
        fn: Callable[..., Any],
        *,
        compute: Strategy | None = None,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        concurrency: Concurrency = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Replace each row with the rows that `fn` returns or yields for it. Otherwise as `map`."""
        code = UserCode(fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs)
        where = Compute.of(fn, compute, concurrency, ray_remote_args)
        return self._then(Step("flat_map", code, where, steps.flat_map_rows))

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | str | None = None,
        compute: Strategy | None = None,
        batch_format: str | None = "default",
        zero_copy_batch: bool = True,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        concurrency: Concurrency = None,
        udf_modifying_row_count: bool = True,
        **ray_remote_args: Any,
    ) -> Self:
        """Replace each batch with what `fn` returns or yields for it. Otherwise as `map`.

        A batch is a dict of NumPy arrays, which may be read-only unless `zero_copy_batch` is false.
        Without a `batch_size`, or with "auto", it is a whole block.
        """
        size: Any = None if batch_size in ("auto", "default") else batch_size
        check_optional_count("batch_size", size)
        blocks.check_format(batch_format)
        code = UserCode(fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs)
        where = Compute.of(fn, compute, concurrency, ray_remote_args)
        if size is None and "GPU" in where.needs:
            raise ValueError(
                "You must provide `batch_size` to `map_batches` when requesting GPUs, since a "
                "whole block may not fit in a GPU's memory."
            )
        is_writable = not zero_copy_batch or bool(ray_remote_args.get("writable_args"))
        apply = partial(steps.map_batches, size=size, format=batch_format, writable=is_writable)
        keeps_rows, is_numpy = not udf_modifying_row_count, batch_format in ("default", "numpy")
        return self._then(Step("map_batches", code, where, apply, size, keeps_rows, is_numpy))

    def filter(
        self,
        fn: Callable[..., Any] | None = None,
        expr: Expr | str | None = None,
        *,
        compute: Strategy | None = None,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: dict[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: dict[str, Any] | None = None,
        concurrency: Concurrency = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Keep the rows for which `fn`, or else `expr`, is true. Otherwise as `map`.

        An expression is much faster than a function, and lets a reader skip data.
        """
        if (fn is None) == (expr is None):
            raise ValueError("Exactly one of 'fn' or 'expr' must be provided.")
        arguments = fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs
        if isinstance(fn, Expr | str):
            raise TypeError(f"fn must be a function or a class. Write filter(expr={fn!r}).")
        if fn is not None:
            code = UserCode(fn, *arguments)
            where = Compute.of(fn, compute, concurrency, ray_remote_args)
            return self._then(Step("filter", code, where, steps.filter_rows))
        if any(each is not None for each in arguments):
            raise ValueError("fn_args and the other arguments for fn cannot be used with expr.")
        predicate = _parse(expr) if isinstance(expr, str) else _checked(expr)
        options = _compute(compute, concurrency, ray_remote_args, [predicate])
        return self._derive(nodes.Filter(self._node, predicate, options))

    def add_column(
        self,
        col: str,
        fn: Callable[[Any], Any],
        *,
        batch_format: str | None = "pandas",
        compute: Strategy | None = None,
        concurrency: Concurrency = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Add or replace a column with the values that `fn` returns for each batch."""
        _check_names("col", [col])
        if batch_format not in (formats := ["pandas", "pyarrow", "numpy"]):
            raise ValueError(f"batch_format must be one of {formats}, but got {batch_format!r}.")
        code, where = UserCode(fn), Compute.of(fn, compute, concurrency, ray_remote_args)
        apply = partial(steps.add_column, name=col, format=batch_format)
        return self._then(Step("add_column", code, where, apply))

    def with_column(
        self,
        column_name: str,
        expr: Expr,
        *,
        compute: Strategy | None = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Add or replace a column with the values of an expression."""
        return self.with_columns({column_name: expr}, compute=compute, **ray_remote_args)

    def with_columns(
        self,
        exprs: Mapping[str, Expr] | Expr | None = None,
        *more_exprs: Mapping[str, Expr] | Expr,
        compute: Strategy | None = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Add or replace several columns, given as a dict or as expressions that have an alias."""
        named: dict[str, Expr] = {}
        for each in (*(() if exprs is None else [exprs]), *more_exprs):
            if isinstance(each, Mapping):
                named.update({name: _checked(value) for name, value in each.items()})
            elif not isinstance(_checked(each), StarExpr):
                if each.name is None:
                    raise ValueError(f"{each} needs a name. Give it one with alias().")
                named[each.name] = each
        _check_names("The names of columns", list(named))
        concurrency = ray_remote_args.pop("concurrency", None)
        options = _compute(compute, concurrency, ray_remote_args, named.values())
        return self._derive(
            nodes.WithColumns(self._node, options, named).merged() if named else self._node
        )

    def select_columns(
        self,
        cols: str | Sequence[str],
        *,
        compute: Strategy | None = None,
        concurrency: int | None = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Keep these columns, in this order."""
        names = _check_names("cols", cols)
        options = _compute(compute, concurrency, ray_remote_args)
        return self._derive(nodes.Select(self._node, options, names))

    def drop_columns(
        self,
        cols: str | Sequence[str],
        *,
        compute: Strategy | None = None,
        concurrency: int | None = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Leave out these columns."""
        names = frozenset(_check_names("cols", cols))
        options = _compute(compute, concurrency, ray_remote_args)
        return self._derive(nodes.Drop(self._node, options, names))

    def rename_columns(
        self,
        names: Sequence[str] | Mapping[str, str],
        *,
        concurrency: int | None = None,
        **ray_remote_args: Any,
    ) -> Self:
        """Rename some columns with a dict from old names to new, or all of them with a list."""
        new: Mapping[str, str] | tuple[str, ...]
        if isinstance(names, Mapping):
            _check_names("The old names", list(names))
            _check_names("The new names", list((new := dict(names)).values()))
        elif isinstance(names, list | tuple):
            new = _check_names("names", names)
        else:
            raise TypeError(f"names must be a list or a dict of strings, but got {names!r}.")
        if not new:
            raise ValueError("rename_columns needs at least one name.")
        options = _compute(None, concurrency, ray_remote_args)
        return self._derive(nodes.Rename(self._node, options, new))

    def limit(self, limit: int) -> Self:
        """The first rows. Little more than those is read or computed."""
        check_count("limit", limit, at_least=0)
        return self._derive(nodes.Limit(self._node, int(limit)))

    def random_sample(self, fraction: float, *, seed: int | RandomSeedConfig | None = None) -> Self:
        """Keep each row with this probability."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"Fraction must be between 0 and 1, but got {fraction}.")
        return self._derive(nodes.Sample(self._node, fraction, Seeds(seed)))

    def randomize_block_order(self, *, seed: int | RandomSeedConfig | None = None) -> Self:
        """Shuffle the blocks and not the rows within them, which moves no data."""
        return self._derive(nodes.ShuffleBlocks(self._node, Seeds(seed)))

    def union(self, *other: DatasetBase) -> Self:
        """These rows, followed by those of each other Dataset."""
        for each in other:
            if not isinstance(each, DatasetBase):
                raise TypeError(f"union() takes Datasets, but got a {type(each).__name__}.")
        # A loop that adds one Dataset at a time must not nest its unions ever deeper.
        datasets: list[DatasetBase] = [self, *other]
        parts = (
            part
            for each in datasets
            for part in (each._node.parts if isinstance(each._node, nodes.Union) else [each._node])
        )
        return self._derive(nodes.Union(tuple(parts)))

    def _then(self, step: Step) -> Self:
        return self._derive(nodes.Apply(self._node, step))


def _compute(
    strategy: object,
    concurrency: Concurrency,
    options: dict[str, Any],
    expressions: Iterable[Expr] = (),
) -> Compute | None:
    """For a step of localray's own. None lets it run wherever its neighbours do."""
    needs_actors = any(each._needs_actors() for each in expressions)
    on_actors = needs_actors or isinstance(strategy, ActorPoolStrategy)
    if on_actors or any(each is not None for each in (strategy, concurrency, *options.values())):
        return Compute.of(object if on_actors else None, strategy, concurrency, options)
    return None


def _checked(expr: object) -> Expr:
    if not isinstance(expr, Expr):
        raise TypeError(f"Expected an expression such as col('a') + 1 or lit(1), but got {expr!r}.")
    return expr


def _check_names(what: str, given: str | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{what} must be a string or a list of strings, but got {given!r}.")
    names = (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{what} must be strings, but got {given!r}.")
    if len(set(names)) < len(names):
        raise ValueError(f"{what} must be unique, but got the duplicate names {list(names)}.")
    return names
