"""The applications' rows on the dashboard, with a part for each replica."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from localray.serve.board import LOAD, Board
from localray.serve.control import views
from localray.serve.control.state import AppState, ReplicaState
from localray.serve.statuses import ApplicationStatusOverview
from localray.util.publishing import Publication, publish_status

_LONGEST_WAIT = 10  # Seconds, for the controller's loop.

_Row = dict[str, Any]


def publish(apps: Mapping[str, AppState]) -> Publication:
    """Publish Serve's status to the dashboard.

    Call this on the controller's loop, because only that may read the applications.
    """
    loop, thread = asyncio.get_running_loop(), threading.get_ident()

    async def describe_on_loop() -> list[_Row]:
        return describe()

    def describe() -> list[_Row]:
        if threading.get_ident() != thread:
            return asyncio.run_coroutine_threadsafe(describe_on_loop(), loop).result(_LONGEST_WAIT)
        return [_describe(name, app) for name, app in sorted(apps.items())]

    return publish_status("Serve applications", describe)


def _describe(name: str, app: AppState) -> _Row:
    overview = views.overview(app)
    up = sum(replica.is_up for replica in app.all_replicas())
    return {
        "Application": name,
        "State": overview.status.value,
        "Route": app.serving.route_prefix,
        "Replicas": f"{up} of {sum(each.target for each in app.deployments.values())}",
        "Message": overview.message or views.progress(app),
        "Parts": list(_parts(app, overview)),
    }


def _parts(app: AppState, overview: ApplicationStatusOverview) -> Iterator[_Row]:
    """A deployment that has no replica still has a row."""
    for name, deployment in app.deployments.items():
        status = overview.deployments[name]
        shared = {"Deployment": name, "State": status.status.value}
        for cells in list(map(_describe_replica, deployment.replicas)) or [{}]:
            yield shared | cells | {"Message": status.message}


def _describe_replica(replica: ReplicaState) -> _Row:
    board = Board.find(replica.board) if replica.board else None  # Only on the controller's host.
    return {
        "Replica": replica.id.unique_id,
        "Doing": replica.phase.value,
        "Requests": int(board.numbers[LOAD]) if board else None,
        "Node": replica.node[:8],
        "Pid": replica.pid or None,
    }
