"""Hands over a job's history and metrics, and awaits its last output, before its driver leaves."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from localray.client.client import Client

_USUAL_WAIT = 0.5  # Seconds. A node that takes longer is overloaded, or frozen.
_LONGEST_WAIT = 4.5


def await_output(client: Client) -> None:
    client.reactor.call_soon(client.history.close, client.tasks.unfinished.values())
    if client.context.config.enable_metrics_collection:  # Its actors are about to be killed.
        from localray.protocol.messages import FlushMetrics

        client.control.ask_briefly(FlushMetrics(client.context.job_id), _USUAL_WAIT)
    if not _flush(client, _USUAL_WAIT) and not _has_stopped_node(client):
        _flush(client, _LONGEST_WAIT)


def _flush(client: Client, timeout: float) -> bool:
    from localray.protocol.messages import FlushOutput

    return client.control.ask_briefly(FlushOutput(client.context.job_id), timeout)


def _has_stopped_node(client: Client) -> bool:
    """Only a node of this host can be seen to be stopped."""
    import psutil

    from localray.protocol.messages import ListNodes

    for node in client.control.ask_within(ListNodes(), _USUAL_WAIT, default=[]):
        try:
            is_here = node.info.host == client.context.access.host and not node.info.death
            if is_here and psutil.Process(node.info.pid).status() == psutil.STATUS_STOPPED:
                return True
        except psutil.Error:
            continue
    return False
