"""The actor that keeps one release's code, and starts its replicas for the controller.

An actor inherits the job of its creator: the import path, the runtime environment, the packages
and the console. The program that deploys creates the launcher, so replicas inherit that program's,
and not those of whichever program happened to start the controller.
"""

from __future__ import annotations

import importlib
import inspect
import math
import time
import traceback
from functools import partial
from typing import Any

import localray as ray
from localray.serve.config import AutoscalingContext, AutoscalingPolicy, DeploymentConfig
from localray.serve.replica.actor import GROUPS, Replica
from localray.serve.specs import NAMESPACE, ReplicaID
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

UNLIMITED = 2**20  # It stands for no limit in an actor's `max_concurrency`.
_NODE_ID = "ray.io/node-id"


def create_launcher(name: str, code: dict[str, Any], policies: dict[str, Any]) -> None:
    """Start a release's launcher. `code` and `policies` hold a ref for each deployment's name."""
    ray.remote(Launcher).options(
        name=name,
        namespace=NAMESPACE,
        lifetime="detached",
        max_restarts=-1,
        max_task_retries=-1,
        max_concurrency=UNLIMITED,
        num_cpus=0,
        resources={"node:__internal_head__": 0.0001},
        scheduling_strategy="DEFAULT",
    ).remote(code, policies)


class Launcher:
    def __init__(self, code: dict[str, Any], policies: dict[str, Any]) -> None:
        # This copies them to the head. They were stored on a node that may be lost.
        refs = [*code.values(), *policies.values()]
        ray.wait(refs, num_returns=len(refs), fetch_local=True)
        self._code = code
        self._policy_refs = policies
        self._policies: dict[str, Any] = {}
        self._policy_states: dict[str, Any] = {}
        self._replica = ray.remote(concurrency_groups=GROUPS)(Replica)

    def launch(self, id: ReplicaID, config: DeploymentConfig, full_nodes: list[str]) -> Any:
        """Start a replica and return its handle.

        A second call with the same id finds the replica that the first has made.
        """
        name, options = id.to_full_id_str(), dict(config.ray_actor_options)
        options["scheduling_strategy"] = "SPREAD"
        if config.placement_group_bundles:
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
                _group(name, config), 0, placement_group_capture_child_tasks=True
            )
        if full_nodes:
            elsewhere = {_NODE_ID: f"!in({','.join(full_nodes)})"}
            options["label_selector"] = {**elsewhere, **options.get("label_selector", {})}
        return self._replica.options(
            **options,
            name=name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_concurrency=UNLIMITED,
            writable_args=True,
        ).remote(id, self._code[id.deployment_id.name])

    def decide(self, context: AutoscalingContext) -> int | str:
        """Run the user's autoscaling policy, and return its decision or its traceback."""
        name = context.deployment_name
        try:
            if name not in self._policies:
                self._policies[name] = _load(ray.get(self._policy_refs[name]))
            context.policy_state = self._policy_states.get(name, {})
            wanted, self._policy_states[name] = self._policies[name](context)
            return math.ceil(wanted)  # type: ignore[no-any-return]
        except Exception:
            return traceback.format_exc()


def _group(name: str, config: DeploymentConfig) -> Any:
    try:
        return ray.util.get_placement_group(name)
    except ValueError:
        return ray.util.placement_group(
            config.placement_group_bundles or [],
            config.placement_group_strategy or "PACK",
            name=name,
            lifetime="detached",
            bundle_label_selector=config.bundle_selectors,
        )


def _load(policy: AutoscalingPolicy) -> Any:
    function: Any = policy.policy_function
    if isinstance(function, str):
        module, _, name = function.rpartition(":" if ":" in function else ".")
        function = getattr(importlib.import_module(module), name)
    if inspect.isclass(function):
        return function(**policy.policy_kwargs)
    return partial(function, **policy.policy_kwargs)


def is_computing(pid: int) -> bool:
    """Whether a process is using a CPU. This runs on the node of a replica that is silent."""
    import psutil

    try:
        process = psutil.Process(pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(0.5)
        return sum(process.cpu_times()[:2]) > before or process.status() == psutil.STATUS_RUNNING
    except psutil.Error:
        return False
