"""One run of a job, from booking its resources to the end of its last process."""

from __future__ import annotations

import json
import signal
from collections.abc import Collection
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from localray import api, exceptions
from localray.calls import groups
from localray.client.client import Client
from localray.client.refs import ObjectRef
from localray.core import labels, resources
from localray.core.masking import Masker
from localray.core.strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from localray.driver import submitted
from localray.job_submission.models import JobDetails, JobErrorType, JobStatus
from localray.job_submission.requests import Submission
from localray.jobs.packages import Package, Packages
from localray.jobs.supervisor import NICENESS, JobSupervisor
from localray.protocol.messages import ListNodes
from localray.shipping import runtime_env

_RECHECK_INTERVAL = 1.0  # Seconds. The only node that could hold a waiting job may die.
_LAST_LINES, _LAST_BYTES = 10, 2000  # Of the log, in the message of a failed job.
_MOST_SWEEPS = 10  # A job's process may start another while a sweep is under way.
_FOR_WORKERS_ONLY = (runtime_env.HOOK, "preload_modules")

_Supervisor: Any = api.remote(JobSupervisor)


@dataclass(eq=False)
class Job:
    """A job that has not ended. The manager's lock guards the fields that change."""

    number: int  # Its place in the history, and in the queue.
    mark: str
    submission: Submission
    env: dict[str, Any]
    packages: list[Package]
    masker: Masker
    details: JobDetails
    drained_attempts: int = 0  # Those that ended with a drained node. They spend no retry.
    log_size: int = 0
    log_trouble: str = ""
    stop_request: futures.Future[None] = field(default_factory=futures.Future)


class Outcome(NamedTuple):
    status: JobStatus
    message: str
    error_type: JobErrorType | None = None
    exit_code: int | None = None
    was_drained: bool = False


STOPPED = Outcome(JobStatus.STOPPED, "Job was intentionally stopped.")


class Observer(Protocol):
    def on_booked(self, job: Job) -> None: ...
    def on_started(self, job: Job, node_id: str) -> None: ...
    def on_output(self, job: Job, output: bytes) -> None: ...


class _Ended(Exception):
    """The attempt is over before its entrypoint has started."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Attempt:
    def __init__(self, job: Job, client: Client, packages: Packages, observer: Observer) -> None:
        self._job = job
        self._client = client
        self._packages = packages
        self._observer = observer
        self._needs = job.submission.needs()
        self._selector = job.submission.entrypoint_label_selector or {}
        self._last_output = b""
        self._stop_timeout = 0.0

    def run(self) -> Outcome:
        """When this returns, the job's resources are free."""
        with ExitStack() as undo:
            try:
                supervisor, node_id = self._prepare(undo)
            except _Ended as end:
                return end.outcome
            except exceptions.RuntimeEnvSetupError as error:
                return _failure(JobErrorType.RUNTIME_ENV_SETUP_FAILURE, str(error))
            except exceptions.RayTaskError as error:
                return _start_error(error)
            except exceptions.RayError as error:
                message = f"Job supervisor actor could not be started. {error}"
                return _failure(JobErrorType.JOB_SUPERVISOR_ACTOR_START_FAILURE, message, error)
            try:
                return self._launch(supervisor, node_id)
            except exceptions.RayError as error:
                kill_marked({self._job.mark})
                message = f"Job supervisor actor died. {error}"
                return _failure(JobErrorType.JOB_SUPERVISOR_ACTOR_DIED, message, error)
            finally:
                self._record(self._job.masker.feed(b"", is_last=True))

    def _prepare(self, undo: ExitStack) -> tuple[Any, str]:
        """A supervisor that is ready to launch the entrypoint, and the id of its node."""
        job = self._job
        self._check_feasible()
        placement = self._place(undo)
        self._observer.on_booked(job)
        for package in job.packages:
            undo.enter_context(self._packages.delivered(package))
        env = {name: value for name, value in job.env.items() if name not in _FOR_WORKERS_ONLY}
        # A driver hands out the work, so it must not wait for the CPU behind its own workers.
        env["env_vars"] = {NICENESS: "0", **(job.env.get("env_vars") or {})}
        supervisor = _Supervisor.options(
            runtime_env=env, max_concurrency=2, enable_task_events=False, **placement
        ).remote()
        undo.callback(api.kill, supervisor)
        prepared = supervisor.prepare.remote(self._variables(), "PATH" in env["env_vars"])
        node_id, self._stop_timeout = self._await(prepared)
        return supervisor, node_id

    def _place(self, undo: ExitStack) -> dict[str, Any]:
        """The supervisor's options. A group books its resources before its environment is built."""
        if not self._needs:
            if self._selector:
                return {"num_cpus": 0, "label_selector": self._selector}
            head = self._client.context.node.id.hex()
            return {
                "num_cpus": 0,
                "scheduling_strategy": NodeAffinitySchedulingStrategy(head, True),
            }
        selectors = [self._selector] if self._selector else None
        group = groups.placement_group([dict(self._needs)], bundle_label_selector=selectors)
        undo.callback(groups.remove_placement_group, group)
        self._await(group.ready())
        custom = dict(self._needs)
        return {
            "num_cpus": custom.pop(resources.CPU, 0),
            "num_gpus": custom.pop(resources.GPU, 0),
            "memory": custom.pop(resources.MEMORY, None),
            "resources": custom,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0),
        }

    def _variables(self) -> dict[str, str]:
        job, id = self._job, self._job.details.submission_id
        metadata = {"job_submission_id": id, "job_name": id, **(job.submission.metadata or {})}
        secrets = job.submission.secrets or {}
        config = {"runtime_env": job.env, "metadata": metadata, "secrets": list(secrets)}
        return {**secrets, submitted.CONFIG: json.dumps(config), submitted.MARK: job.mark}

    def _await(self, ref: ObjectRef[Any]) -> Any:
        result, stop_request = ref.future(), self._job.stop_request
        while not (result.done() or stop_request.done()):
            either = (result, stop_request)
            if not futures.wait(either, _RECHECK_INTERVAL, futures.FIRST_COMPLETED).done:
                self._check_feasible()
        if result.done():
            return result.result()
        raise _Ended(STOPPED)

    def _check_feasible(self) -> None:
        if not (self._needs or self._selector):
            return
        rules, needs = labels.parse_selector("", self._selector), resources.to_fixed(self._needs)
        living = [
            node.info for node in self._client.control.ask(ListNodes()) if not node.info.death
        ]
        nodes = [dict(node.resources) for node in living if labels.matches(rules, node.labels)]
        if any(all(node.get(name, 0) >= amount for name, amount in needs) for node in nodes):
            return
        if nodes:
            most = [(name, max(node.get(name, 0) for node in nodes)) for name, _ in needs]
            lack = (
                f"it needs {resources.describe(needs)} on one node, and the most of each on a "
                f"node{' with its labels' * bool(rules)} is {resources.describe(most)}"
            )
        else:
            lack = f"no node has the labels {labels.describe(rules)}"
        message = f"The job cannot be scheduled: {lack}. Ask for less, or add a node."
        raise _Ended(_failure(JobErrorType.JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE, message))

    def _launch(self, supervisor: Any, node_id: str) -> Outcome:
        """The entrypoint may run before its launch is confirmed, so a stop waits for that too."""
        launched = supervisor.launch.remote(self._job.submission.entrypoint)
        futures.wait((launched.future(), self._job.stop_request), None, futures.FIRST_COMPLETED)
        try:
            api.get(launched, timeout=self._stop_timeout)
        except exceptions.RayTaskError as error:
            return _start_error(error)
        self._observer.on_started(self._job, node_id)
        return self._follow(supervisor)

    def _follow(self, supervisor: Any) -> Outcome:
        stop_request, is_stopping, code = self._job.stop_request, False, None
        while code is None:
            progress = supervisor.read.remote()
            if not is_stopping:
                futures.wait((progress.future(), stop_request), None, futures.FIRST_COMPLETED)
                if is_stopping := stop_request.done():
                    supervisor.stop.remote()
            output, code = api.get(progress, timeout=self._stop_timeout)
            self._record(self._job.masker.feed(output, is_last=code is not None))
        if is_stopping:
            return STOPPED
        if not code:
            return Outcome(JobStatus.SUCCEEDED, "Job finished successfully.", exit_code=0)
        last_lines = self._last_output.decode(errors="replace").splitlines()[-_LAST_LINES:]
        how = f" ({signal.strsignal(-code)})" if code < 0 else ""
        message = f"Job entrypoint command failed with exit code {code}{how}"
        message += "\n".join([", last available logs:", *last_lines]) if last_lines else "."
        return Outcome(JobStatus.FAILED, message, JobErrorType.JOB_ENTRYPOINT_COMMAND_ERROR, code)

    def _record(self, output: bytes) -> None:
        if output:
            self._last_output = (self._last_output + output)[-_LAST_BYTES:]
            self._observer.on_output(self._job, output)


def kill_marked(marks: Collection[str]) -> None:
    """End what these jobs have on this host, when their supervisors cannot."""
    import psutil

    killed: set[psutil.Process] = set()
    for _ in range(_MOST_SWEEPS):
        count = len(killed)
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(submitted.MARK) in marks:
                    process.kill()
                    killed.add(process)
        if len(killed) == count:
            return


def _start_error(error: exceptions.RayTaskError) -> Outcome:
    message = f"Job entrypoint command could not be started: {error.cause}"
    return _failure(JobErrorType.JOB_ENTRYPOINT_COMMAND_START_ERROR, message)


def _failure(kind: JobErrorType, message: str, error: Exception | None = None) -> Outcome:
    return Outcome(JobStatus.FAILED, message, kind, was_drained=getattr(error, "preempted", False))
