"""The state API: what a cluster is doing, and what it has done.

Without an `address`, each function asks the cluster that this process is connected to, or else the
one that `init("auto")` would find. `raise_on_missing_output` and `_explain` have no effect.
"""

import codecs
import sys
from collections.abc import Callable, Generator, Iterable
from fnmatch import fnmatchcase
from typing import Any

from localray.client.refs import ObjectRef
from localray.core.ids import TASK_ID_SIZE
from localray.core.text import without_colours
from localray.protocol.logs import pid_of
from localray.util.state import live, logs, summaries, tables, tasks
from localray.util.state.common import (
    ActorState,
    ClusterEventState,
    JobState,
    NodeState,
    ObjectState,
    PlacementGroupState,
    RuntimeEnvState,
    TaskState,
    WorkerState,
)
from localray.util.state.query import Filter, Query, Row, S
from localray.util.state.source import Ask, connect

__all__ = [
    "get_actor",
    "get_job",
    "get_log",
    "get_node",
    "get_objects",
    "get_placement_group",
    "get_task",
    "get_worker",
    "list_actors",
    "list_cluster_events",
    "list_jobs",
    "list_logs",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_runtime_envs",
    "list_tasks",
    "list_workers",
    "summarize_actors",
    "summarize_objects",
    "summarize_tasks",
]

_Table = Callable[[Ask], Iterable[Row]]


def list_tasks(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[TaskState]:
    """One row for each actor's creation, then one for each attempt of each call, oldest first."""
    return _list(tasks.tasks, Query(TaskState, filters, limit, detail), address, timeout)


def list_actors(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[ActorState]:
    """Dead actors too."""
    return _list(tables.actors, Query(ActorState, filters, limit, detail), address, timeout)


def list_nodes(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[NodeState]:
    """Dead nodes too. The head comes first."""
    return _list(tables.nodes, Query(NodeState, filters, limit, detail), address, timeout)


def list_objects(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[ObjectState]:
    """The values in the object store. Small ones never go there."""
    return _list(tables.objects, Query(ObjectState, filters, limit, detail), address, timeout)


def list_placement_groups(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[PlacementGroupState]:
    """Removed groups too."""
    return _list(
        tables.placement_groups,
        Query(PlacementGroupState, filters, limit, detail),
        address,
        timeout,
    )


def list_workers(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[WorkerState]:
    """Drivers and workers, dead ones too."""
    return _list(tables.workers, Query(WorkerState, filters, limit, detail), address, timeout)


def list_jobs(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[JobState]:
    """One row for each driver that joined by itself, and then one for each submitted job."""
    return _list(tables.jobs, Query(JobState, filters, limit, detail), address, timeout)


def list_runtime_envs(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[RuntimeEnvState]:
    """One row for each node and environment that has workers."""
    query = Query(RuntimeEnvState, filters, limit, detail)
    return _list(tables.runtime_envs, query, address, timeout)


def list_cluster_events(
    address: str | None = None,
    filters: Iterable[Filter] | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[ClusterEventState]:
    """What has happened to nodes, jobs and actors, and why. The latest `limit`, oldest first."""
    query = Query(ClusterEventState, filters, limit, detail)
    return _list(tables.events, query, address, timeout)[::-1]


def list_logs(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    glob_filter: str | None = None,
    timeout: float = 30,
) -> dict[str, list[str]]:
    """The names of a node's logs, under "worker_out", "worker_err" and "internal"."""
    with connect(address, timeout) as ask:
        found = live.logs(ask, logs.choose_node(ask, node_id, node_ip))
    groups: dict[str, list[str]] = {}
    for name in (log["name"] for log in found if fnmatchcase(log["name"], glob_filter or "*")):
        group = "internal" if pid_of(name) is None else f"worker_{name.rpartition('.')[2]}"
        groups.setdefault(group, []).append(name)
    return groups


def get_log(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    pid: int | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = 30,
    suffix: str = "out",
    encoding: str | None = "utf-8",
    errors: str | None = "strict",
    submission_id: str | None = None,
    attempt_number: int = 0,
    _interval: float | None = None,
    filter_ansi_code: bool = False,
) -> Generator[Any]:
    """A log in pieces of text, or of bytes if `encoding` is None. `tail` is a number of lines."""
    if suffix not in ("out", "err"):
        raise ValueError(f"suffix must be 'out' or 'err', but got {suffix!r}.")
    if not isinstance(tail, int):
        raise TypeError(f"tail must be a number of lines, or -1 for all, but got {tail!r}.")
    with connect(address, timeout) as ask:
        is_stderr = suffix == "err"
        log: logs.Log | logs.JobLog
        if actor_id:
            log = logs.of_actor(ask, actor_id, is_stderr=is_stderr)
        elif task_id:
            log = logs.of_task(ask, task_id, attempt_number, is_stderr=is_stderr)
        elif pid:
            log = logs.of_worker(ask, int(pid), node_id, node_ip, is_stderr)
        elif filename:
            log = logs.Log(logs.choose_node(ask, node_id, node_ip), filename)
            log.read(ask, None)  # This raises if there is no such log.
        elif submission_id:
            log = logs.JobLog(submission_id)
        else:
            raise ValueError("Give a filename, an actor_id, a task_id, a pid or a submission_id.")
        pieces = log.pieces(ask, tail, follow, _interval or 0.5)
        if filter_ansi_code:
            # Latin-1 leaves every other byte as it is.
            pieces = (without_colours(p.decode("latin-1")).encode("latin-1") for p in pieces)
        yield from codecs.iterdecode(pieces, encoding, errors or "strict") if encoding else pieces


def get_task(
    id: str | ObjectRef[Any],
    address: str | None = None,
    timeout: float = 30,
    _explain: bool = False,
) -> TaskState | list[TaskState] | None:
    """The task with this id or this result. A list, if it has had several attempts."""
    if isinstance(id, ObjectRef):
        id = id.binary()[:TASK_ID_SIZE].hex()
    attempts = _list(tasks.tasks, _by_id(TaskState, "task_id", id), address, timeout)
    return attempts if len(attempts) > 1 else _first(attempts)


def get_actor(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> ActorState | None:
    """The actor with this hex id, or None if there is none."""
    query = _by_id(ActorState, "actor_id", id)
    return _first(_list(tables.actors, query, address, timeout))


def get_node(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> NodeState | None:
    """The node with this hex id, or None if there is none."""
    query = _by_id(NodeState, "node_id", id)
    return _first(_list(tables.nodes, query, address, timeout))


def get_placement_group(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> PlacementGroupState | None:
    """The placement group with this hex id, or None if there is none."""
    query = _by_id(PlacementGroupState, "placement_group_id", id)
    return _first(_list(tables.placement_groups, query, address, timeout))


def get_job(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> JobState | None:
    """The job with this hex id or submission id, or None if there is none."""
    queries = (_by_id(JobState, column, id) for column in ("job_id", "submission_id"))
    return _first([job for query in queries for job in _list(tables.jobs, query, address, timeout)])


def get_worker(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> WorkerState | None:
    """The worker or driver with this hex id, or None if there is none."""
    return _first(_list(tables.workers, _by_id(WorkerState, "worker_id", id), address, timeout))


def get_objects(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> list[ObjectState]:
    """A list with the object of this hex id, if that is in the store."""
    return _list(tables.objects, _by_id(ObjectState, "object_id", id), address, timeout)


def summarize_tasks(
    address: str | None = None,
    timeout: float = 30,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> dict[str, Any]:
    """How many attempts of each function are in each state."""
    with connect(address, timeout) as ask:
        return {"cluster": summaries.of_tasks(tasks.tasks(ask))}


def summarize_actors(
    address: str | None = None,
    timeout: float = 30,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> dict[str, Any]:
    """How many actors of each class are in each state."""
    with connect(address, timeout) as ask:
        return {"cluster": summaries.of_actors(tables.actors(ask))}


def summarize_objects(
    address: str | None = None,
    timeout: float = 30,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> dict[str, Any]:
    """How much of the object store each call site has filled."""
    with connect(address, timeout) as ask:
        return {"cluster": summaries.of_objects(tables.objects(ask))}


def _list(table: _Table, query: Query[S], address: str | None, timeout: float) -> list[S]:
    with connect(address, timeout) as ask:
        return query.run(table(ask))


def _by_id(schema: type[S], column: str, id: str) -> Query[S]:
    if not isinstance(id, str):
        raise TypeError(f"id must be a str, such as an id's hex(), but got {id!r}.")
    return Query(schema, [(column, "=", id)], sys.maxsize, detail=True)


def _first(rows: list[S]) -> S | None:
    return rows[0] if rows else None
