"""What localray has and Ray lacks. The hand-off refuses these, and the portability check warns."""

from __future__ import annotations

import os
from typing import Any, NoReturn

CHECK = "LOCALRAY_CHECK_PORTABILITY"

# Those that work on Ray, and the module of each. It takes Ray's names from `util.engine`.
PORTABLE = {
    "util.Executor": "localray.util.executor",
    "util.progress": "localray.util.progress_bar",
}

_KILL_A_NODE = "Use cluster.remove_node(node, allow_graceful=False)."
_ONLY_HERE = "Skip this test on Ray."

# Ray does not start if its `_system_config` has one of these.
SETTINGS = ("job_history_count", "job_history_days", "max_running_jobs")

# The others, and what to do on Ray instead.
LOCAL_ONLY = {
    "the option timeout": "Use get(ref, timeout=...), then cancel(ref).",
    "the option writable_args": "Copy the array inside the task.",
    "init(local_mode=True)": "Leave it out.",
    **{f"the setting {name}": f"Use the variable RAY_{name} instead." for name in SETTINGS},
    "retries and secrets in submit_job()": "Submit again yourself, and use env_vars.",
    'placement_group(lifetime="creator")': "Remove the group in a `finally`.",
    "experimental.in_store": "Return the value itself.",
    "util.collect_metrics": "Read Ray's Prometheus endpoint.",
    "util.draining_nodes": "In Train, use get_preemption_info().",
    "util.explain": "Use `ray status` or Ray's dashboard.",
    "util.metrics_are_enabled": "Record in any case.",
    "util.note_unportable": "Leave it out.",
    "util.publish_status": "Use util.metrics.",
    "util.renew_workers": "Call shutdown(), then init().",
    "with Cluster()": "Call cluster.shutdown() in a `finally`.",
    "Cluster.node_of": "Have the task report get_runtime_context().get_node_id().",
    "Node.kill": _KILL_A_NODE,
    "Node.freeze": _KILL_A_NODE,
    "Node.resume": _ONLY_HERE,
    "testing.delay_messages": _ONLY_HERE,
    "testing.kill_worker": "Have the task report its pid, and use os.kill().",
    "testing.lose_object": _KILL_A_NODE,
    "testing.wait_until_dead": "Use wait_until() on nodes(), or on a call of the actor.",
    "testing.wait_until_running": "Hold the task at a Gate, and wait for its arrival.",
}

# What localray accepts and Ray refuses, and what to write instead.
REFUSED_BY_RAY = {
    "remote() with empty brackets": "Write @remote.",
    "remote(target, **options)": "Write remote(**options)(target).",
    "an `async def` task": "Call asyncio.run() in a plain function.",
    "a task that is not a plain function": "Call it from one.",
    "options() of the result of options()": "Give all options in one call.",
    "concurrency_groups in options()": "Give them to @remote(...).",
    "an option that is a number of numpy's or a fraction": "Convert it with int() or float().",
    "None for an option that has a default of another type": "Leave the option out.",
    "retry_exceptions with a class that is not an Exception": "Leave that class out.",
    "memory among the custom resources": "Use the option memory.",
    "name or _labels in @method": "Give it to the method's options().",
    "an InputNode outside a `with`": "Build the graph inside `with InputNode() as inp`.",
    "refs in asyncio.wait() from Python 3.11": "Pass ref.as_future().",
    "is_canceled() in an async actor": "Catch asyncio.CancelledError.",
}


class PortabilityWarning(UserWarning):
    """The program leans on something that Ray lacks."""


def is_checking() -> bool:
    return os.environ.get(CHECK, "0").lower() not in ("", "0", "false", "no")


def describe(addition: str) -> str:
    if addition in REFUSED_BY_RAY:
        return f"Ray refuses {addition}. {REFUSED_BY_RAY[addition]}"
    return f"Ray lacks {addition}, which is localray's own. {LOCAL_ONLY[addition]}"


def refuse(addition: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    """What a call of an addition comes to under the hand-off."""
    raise NotImplementedError(f"{describe(addition)} The engine is Ray, by LOCALRAY_ENGINE.")
