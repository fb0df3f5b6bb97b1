"""read_sql and write_sql, on SQLite and on PostgreSQL."""

import contextlib
import datetime
import decimal
import functools
import os
import sqlite3

import pytest

from localray import data
from tests.postgres import postgres  # noqa: F401

HOSTILE = "x'); DROP TABLE t; -- %s ?"


def execute(connect, sql):
    with contextlib.closing(connect()) as connection:
        cursor = connection.execute(sql)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
        return rows


@pytest.fixture
def sqlite(tmp_path):
    connect = functools.partial(sqlite3.connect, tmp_path / "a.db", timeout=60)
    execute(connect, "CREATE TABLE t (id INTEGER, name TEXT)")
    return connect


def test_values_stay_values_in_sqlite(runtime, sqlite, caplog):
    rows = [{"id": 2**62 + 1, "name": HOSTILE}, {"id": None, "name": None}]
    data.from_items(rows).write_sql("INSERT INTO t VALUES (?, ?)", sqlite)

    assert data.read_sql("SELECT * FROM t ORDER BY id DESC", sqlite).take_all() == rows
    chosen = data.read_sql("SELECT * FROM t WHERE name = ?", sqlite, sql_params=[HOSTILE])
    assert chosen.take_all() == rows[:1]
    assert data.read_sql("SELECT * FROM t WHERE 0", sqlite).columns() == ["id", "name"]
    assert data.read_sql("SELECT * FROM t", sqlite, shard_keys=["id"]).count() == 2
    assert "reads in one task" in caplog.text


def test_a_bad_query_is_named(runtime, sqlite):
    for sql, options, message in [
        ("SELECT id, id FROM t", {}, "Rename them with AS"),
        ("DELETE FROM t", {}, "a query that returns rows"),
        ("SELECT * FROM t", {"shard_keys": [HOSTILE]}, "list of column names"),
        ("SELECT * FROM t", {"shard_hash_fn": HOSTILE}, "name of a function"),
    ]:
        with pytest.raises(ValueError, match=message):
            data.read_sql(sql, sqlite, **options).take()


def dying(connect, gate, moment):
    """Connections, of which the first to reach a moment ends its process."""

    class Connection:
        def __init__(self):
            self._real = connect()
            self.cursor = self._real.cursor

        def commit(self):
            self._real.commit()
            self._reach("commit")

        def close(self):
            self._real.close()
            self._reach("close")

        def _reach(self, now):
            if now == moment and gate.arrive() == 1:
                os._exit(1)

    return Connection


def test_a_worker_that_dies_after_its_commit_inserts_nothing_twice(runtime, sqlite, gate):
    dataset = data.range(5, override_num_blocks=1)

    dataset.write_sql("INSERT INTO t (id) VALUES (?)", dying(sqlite, gate, "close"))

    assert gate.arrivals()
    assert execute(sqlite, "SELECT id FROM t") == [(n,) for n in range(5)]


def test_a_worker_that_dies_within_its_commit_is_reported(runtime, sqlite, gate):
    dataset = data.range(5, override_num_blocks=1)

    with pytest.raises(RuntimeError, match="may or may not be in the table"):
        dataset.write_sql("INSERT INTO t (id) VALUES (?)", dying(sqlite, gate, "commit"))

    assert execute(sqlite, "SELECT COUNT(*) FROM t") == [(5,)]


def test_postgresql(runtime, postgres, caplog):  # noqa: F811
    execute(postgres, "CREATE TABLE t (id int8, name text, price numeric, at timestamptz, v int[])")
    noon = datetime.datetime(2024, 1, 2, 12, tzinfo=datetime.timezone.utc)
    rows = [
        {"id": n, "name": HOSTILE if n % 2 else None, "price": decimal.Decimal("1.10")}
        | {"at": noon, "v": [n, 1]}
        for n in range(40)
    ]
    insert = "INSERT INTO t VALUES (%s, %s, %s, %s, %s)"
    data.from_items(rows, override_num_blocks=4).write_sql(insert, postgres)

    def read(sql, **options):
        dataset = data.read_sql(sql, postgres, override_num_blocks=3, **options)
        return sorted(dataset.take_all(), key=lambda row: row["id"])

    sharded = {"shard_keys": ["id", '"name"'], "shard_hash_fn": "hashtext"}
    assert read("SELECT * FROM t;") == read("SELECT * FROM t; ", **sharded) == rows
    assert read("SELECT * FROM t WHERE name = %s", sql_params=[HOSTILE], **sharded) == rows[1::2]
    assert len({row["p"] for row in read("SELECT *, pg_backend_pid() p FROM t", **sharded)}) == 3
    assert "reads in one task" not in caplog.text
    assert read("SELECT * FROM t", shard_keys=["id"]) == rows
    assert "'hashtext' in PostgreSQL" in caplog.text

    execute(postgres, "CREATE TABLE small (id int8 CHECK (id < 3))")
    with pytest.raises(Exception, match="violates check constraint"):
        data.range(5, override_num_blocks=1).write_sql("INSERT INTO small VALUES (%s)", postgres)
    assert execute(postgres, "SELECT COUNT(*) FROM small") == [(0,)]
