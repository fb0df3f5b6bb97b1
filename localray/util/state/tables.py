"""Turns control's answers into rows with Ray's columns. Those of tasks are in `tasks`."""

import json
import math
from collections.abc import Iterator
from datetime import datetime

import msgspec

from localray.calls import groups
from localray.client import errors
from localray.core import resources
from localray.protocol.messages import (
    Inspect,
    JobCall,
    ListEvents,
    ListGroups,
    ListNodes,
    NodeStatus,
)
from localray.protocol.specs import JOB_SERVER
from localray.protocol.values import Failure
from localray.util.state.query import Row
from localray.util.state.source import Ask


def actors(ask: Ask) -> Iterator[Row]:
    for actor in ask(Inspect("actors")):
        if failure := death_of(actor):
            context = {"error_message": str(errors.build(failure))}
            actor["death_cause"] = {"actor_died_error_context": context}
        yield actor


def death_of(actor: Row) -> Failure | None:
    return msgspec.convert(actor["death_cause"], Failure) if actor["death_cause"] else None


def events(ask: Ask) -> Iterator[Row]:
    """The latest first."""
    for event in reversed(ask(ListEvents())):
        yield {
            "event_id": str(event.number),
            "time": str(datetime.fromtimestamp(int(event.time))),
            "severity": event.severity,
            "source_type": "JOBS" if event.subject == "JOB" else "GCS",
            "subject": event.subject,
            "message": event.text,
            "custom_fields": event.facts,
        }


def state_of(node: NodeStatus) -> Row:
    if not (drain := node.drain):
        death = node.info.death
        return {"state": "DEAD" if death else "ALIVE", "state_message": death or None}
    facts = [
        drain.reason,
        f"{drain.seconds:.0f} s left" if drain.seconds < math.inf else "no deadline",
        drain.remaining and f"it still has {drain.remaining}",
    ]
    return {"state": "DRAINING", "state_message": "; ".join(filter(None, facts))}


def nodes(ask: Ask) -> Iterator[Row]:
    for node in ask(ListNodes()):
        info = node.info
        yield {
            "node_id": info.id.hex(),
            "node_ip": info.ip,
            "node_name": info.ip,
            "is_head_node": node.is_head,
            **state_of(node),
            "resources_total": resources.to_floats(info.resources),
            "labels": info.labels,
        }


def objects(ask: Ask) -> Iterator[Row]:
    for stored in ask(Inspect("objects")):
        if stored["node_ids"]:  # Otherwise it is lost.
            yield stored | {"call_site": stored["call_site"] or "disabled"}


def placement_groups(ask: Ask) -> Iterator[Row]:
    for status in ask(ListGroups()):
        row = groups.describe(status)
        bundles = [
            {
                "bundle_id": {"placement_group_id": row["placement_group_id"], "bundle_index": i},
                "unit_resources": amounts,
                "node_id": row["bundles_to_node_id"][i],
            }
            for i, amounts in row["bundles"].items()
        ]
        yield row | {
            "creator_job_id": status.job.hex(),
            "is_detached": status.spec.detached,
            "bundles": bundles,
        }


def runtime_envs(ask: Ask) -> Iterator[Row]:
    for row in ask(Inspect("environments")):
        if env := json.loads(row["serialized_runtime_env"] or "{}"):
            yield row | {"runtime_env": env, "success": True, "error": None}


def workers(ask: Ask) -> Iterator[Row]:
    for job in ask(Inspect("jobs")):
        yield job | {
            "worker_id": job["driver_id"],
            "worker_type": "DRIVER",
            "is_alive": job["is_running"],
            "exit_detail": None,
        }
    for worker in ask(Inspect("workers")):
        yield worker | {"worker_type": "WORKER"}


def jobs(ask: Ask) -> Iterator[Row]:
    """The drivers, and then the submitted jobs. This never starts the job server."""
    answer = ask(JobCall("GET", "/api/jobs/?own=1", may_start=False))
    rows = msgspec.json.decode(answer.body) if answer and answer.status == 200 else []
    submitted = [row for row in rows if row["type"] == "SUBMISSION"]
    drivers = {job["job_id"]: job for job in ask(Inspect("jobs")) if job["namespace"] != JOB_SERVER}
    for row in submitted:
        drivers.pop(row["job_id"], None)
    for job in drivers.values():
        driver = {"id": job["job_id"], "node_ip_address": job["ip"], "pid": str(job["pid"])}
        unknown = dict.fromkeys(("submission_id", "message", "error_type"))
        yield job | unknown | {"type": "DRIVER", "driver_info": driver}
    yield from submitted
