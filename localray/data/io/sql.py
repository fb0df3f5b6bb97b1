"""Reads and writes through any connector of Python's DB-API."""

from __future__ import annotations

import contextlib
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from localray.data import blocks as tables
from localray.data import columns
from localray.data.block import BlockMetadata
from localray.data.blocks import Block
from localray.data.datasource.datasink import Datasink, TaskContext, WriteResult
from localray.data.datasource.datasource import Datasource, ReadTask
from localray.experimental import internal_kv

Connect = Callable[[], Any]

_logger = logging.getLogger("localray.data")

_ROWS_AT_ONCE = 2**15
# These go into the query as they are, so they must be names: plain, or quoted in some dialect.
_NAME = re.compile(r'[^\W\d][\w$]*|"[^"\\]+"|`[^`\\]+`')
_FUNCTION = re.compile(r"[^\W\d][\w.]*")
_NAMESPACE = "localray.data.sql"
_COMMITTING, _COMMITTED = b"committing", b"committed"


class Query(Datasource):
    def __init__(
        self, sql: str, connect: Connect, params: Any, keys: Sequence[str] | None, hash_fn: str
    ) -> None:
        _check(sql, connect)
        if isinstance(params, str | bytes):
            raise TypeError(f"sql_params must be a sequence or a dict, but got {params!r}.")
        if isinstance(keys, str) or not all(map(_NAME.fullmatch, keys or ())):
            raise ValueError(
                f"shard_keys must be a list of column names, but got {keys!r}. Quote an unusual "
                "name as your database does."
            )
        if not _FUNCTION.fullmatch(hash_fn):
            raise ValueError(f"shard_hash_fn must be the name of a function, but got {hash_fn!r}.")
        self._sql = sql
        self._connect = connect
        self._params = params
        self._keys = keys
        self._hash_fn = hash_fn

    def get_name(self) -> str:
        return "read_sql"

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        queries = [self._sql]
        if self._keys and parallelism > 1 and self._can_shard(parallelism):
            queries = [self._shard(index, parallelism) for index in range(parallelism)]
        unknown = BlockMetadata(None, None, None)
        at_once = min(per_task_row_limit or _ROWS_AT_ONCE, _ROWS_AT_ONCE)
        return [
            ReadTask(partial(self._read, query, at_once), unknown, None, per_task_row_limit)
            for query in queries
        ]

    def _shard(self, index: int, count: int) -> str:
        hashed = f"{self._hash_fn}(CONCAT({', '.join(self._keys or ())}))"
        # The line break ends a comment, and COALESCE gives the rows with a null key a shard.
        inner = self._sql.rstrip().rstrip(";")
        shard = f"COALESCE(ABS(MOD({hashed}, {count})), 0)"
        return f"SELECT * FROM ({inner}\n) AS T WHERE {shard} = {index}"

    def _can_shard(self, count: int) -> bool:
        with _cursor(self._connect) as (_, cursor):
            try:
                self._execute(cursor, f"{self._shard(0, count)} AND 1 = 0")
            except Exception as error:  # Each connector has classes of its own.
                _logger.warning(
                    "read_sql() reads in one task, because the database cannot shard the query "
                    "(%s). It needs MOD, ABS, CONCAT and a shard_hash_fn that returns an integer, "
                    "such as 'hashtext' in PostgreSQL.",
                    str(error).strip().partition("\n")[0],
                )
                return False
        return True

    def _execute(self, cursor: Any, query: str) -> None:
        cursor.execute(query, *([] if self._params is None else [self._params]))

    def _read(self, query: str, at_once: int) -> Iterator[Block]:
        with _cursor(self._connect) as (_, cursor):
            self._execute(cursor, query)
            if cursor.description is None:
                raise ValueError(f"read_sql() needs a query that returns rows, but got {query!r}.")
            names = [column[0] for column in cursor.description]
            if len(set(names)) < len(names):
                raise ValueError(f"The query's columns {names} must differ. Rename them with AS.")
            rows = cursor.fetchmany(at_once)
            yield _as_block(names, rows)
            while rows and (rows := cursor.fetchmany(at_once)):
                yield _as_block(names, rows)


class Statement(Datasink[None]):
    """Each task is one transaction. It notes its commit in the runtime, for a retry to find."""

    def __init__(self, sql: str, connect: Connect) -> None:
        _check(sql, connect)
        self._sql = sql
        self._connect = connect
        self._prefix = f"{uuid.uuid4().hex}/"

    def get_name(self) -> str:
        return "write_sql"

    def write(self, blocks: Iterable[Block], ctx: TaskContext) -> None:
        key = f"{self._prefix}{ctx.task_idx}"
        state = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
        if state == _COMMITTING:
            raise RuntimeError(
                f"The worker of write_sql()'s task {ctx.task_idx} was lost while it committed, so "
                "its rows may or may not be in the table. They are not written again."
            )
        # The earlier steps run first, so that they hold no lock in the database.
        finished = list(blocks)
        if state == _COMMITTED:
            return
        with _cursor(self._connect) as (connection, cursor):
            for block in finished:
                for start in range(0, len(block), _ROWS_AT_ONCE):
                    cursor.executemany(self._sql, self._values(block.slice(start, _ROWS_AT_ONCE)))
            internal_kv._internal_kv_put(key, _COMMITTING, namespace=_NAMESPACE)
            if hasattr(connection, "commit"):
                connection.commit()
            internal_kv._internal_kv_put(key, _COMMITTED, namespace=_NAMESPACE)

    def on_write_complete(self, write_result: WriteResult[None]) -> None:
        self._forget()

    def on_write_failed(self, error: Exception) -> None:
        with contextlib.suppress(Exception):  # The runtime may be what has failed.
            self._forget()

    def _forget(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)

    def _values(self, block: Block) -> list[tuple[Any, ...]]:
        rows = tables.to_rows(block)
        return [tuple(map(_as_builtin, row.values())) for row in rows]


@contextlib.contextmanager
def _cursor(connect: Connect) -> Iterator[tuple[Any, Any]]:
    """Closing a connection rolls back what it has not committed."""
    connection = connect()
    if not hasattr(connection, "cursor"):
        raise ValueError(
            f"connection_factory must return a DB-API connection, but returned {connection!r}. "
            "For SQLAlchemy, return engine.raw_connection()."
        )
    with contextlib.closing(connection):
        yield connection, connection.cursor()


def _check(sql: object, connect: object) -> None:
    if not isinstance(sql, str):
        raise TypeError(f"sql must be a string, but got {sql!r}.")
    if not callable(connect) or hasattr(connect, "cursor"):
        raise TypeError(
            "connection_factory must be a function that opens a connection, such as "
            f"lambda: sqlite3.connect(path), but got {connect!r}."
        )


def _as_block(names: list[str], rows: Sequence[Any]) -> Block:
    values = [tuple(row.values()) if isinstance(row, Mapping) else row for row in rows]
    by_column = zip(*values, strict=True) if values else [()] * len(names)
    return pa.table([columns.from_values(list(column)) for column in by_column], names)


def _as_builtin(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
