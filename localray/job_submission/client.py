"""The client of the Jobs API."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from localray.client import current, portability
from localray.driver.shipping import Shipment
from localray.job_submission.channels import (
    CHUNK,
    Channel,
    ClusterChannel,
    RequestError,
    job_path,
)
from localray.job_submission.models import JobDetails, JobStatus
from localray.job_submission.requests import Submission
from localray.shipping import runtime_env as envs
from localray.transport import discovery

_NOT_FOUND = 404


class JobSubmissionClient:
    """Submits jobs to a cluster, and reports on them.

    `address` is a cluster's `HOST:PORT` or the URL of its Jobs API. With none or "auto", it is
    RAY_API_SERVER_ADDRESS, the runtime that this process is in, or what `init("auto")` finds.
    `metadata` goes with every job. `cookies`, `headers` and `verify` are for a URL. A request that
    the server refuses raises RuntimeError.
    """

    def __init__(
        self,
        address: str | None = None,
        create_cluster_if_needed: bool = False,
        cookies: dict[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
        headers: dict[str, Any] | None = None,
        verify: str | bool | None = True,
    ) -> None:
        if not isinstance(address, str | None):
            raise TypeError(f"address must be a str such as 'auto', but got {address!r}.")
        for name, value in (("cookies", cookies), ("metadata", metadata), ("headers", headers)):
            if not isinstance(value, dict | None):
                raise TypeError(f"{name} must be a dict, but got a {type(value).__name__}.")
        if not isinstance(verify, str | bool | None):
            raise TypeError(f"verify must be a bool or a path as a str, but got {verify!r}.")
        if isinstance(verify, str) and not os.path.exists(verify):
            raise FileNotFoundError(f"verify names {verify!r}, which does not exist.")
        address = _find_address() if address in (None, "", "auto") else address
        assert address
        self._channel: Channel
        if address.startswith(("http://", "https://")):
            from localray.job_submission.http_channel import HttpChannel

            self._channel = HttpChannel(address, headers or {}, cookies or {}, verify)
        else:
            self._channel = ClusterChannel(address)
        self._metadata = metadata or {}
        self.get_version()

    def get_address(self) -> str:
        """The URL, or the cluster's address, to which the requests go."""
        return self._channel.address

    def get_version(self) -> str:
        """The version of the Jobs API."""
        return str(self._call("GET", "/api/version")["version"])

    def submit_job(
        self,
        *,
        entrypoint: str,
        job_id: str | None = None,
        runtime_env: dict[str, Any] | None = None,
        metadata: dict[str, str] | None = None,
        submission_id: str | None = None,
        entrypoint_num_cpus: int | float | None = None,
        entrypoint_num_gpus: int | float | None = None,
        entrypoint_memory: int | None = None,
        entrypoint_resources: dict[str, float] | None = None,
        entrypoint_label_selector: dict[str, str] | None = None,
        max_retries: int = 0,
        retry_delay: float = 1.0,
        secrets: dict[str, str] | None = None,
    ) -> str:
        """Queue a shell command, and return its submission id.

        A failed job runs up to `max_retries` more times, after `retry_delay` seconds that double
        each time. `secrets` are variables for the job and its tasks, which are not stored and are
        masked in its log.
        """
        if max_retries or secrets or retry_delay != 1.0:
            portability.note("retries and secrets in submit_job()")
        if not isinstance(metadata, dict | None):
            raise TypeError(f"metadata must be a dict of str, but got {metadata!r}.")
        fields = {
            "entrypoint": entrypoint,
            "job_id": job_id,
            "submission_id": submission_id,
            "metadata": self._metadata | (metadata or {}),
            "entrypoint_num_cpus": entrypoint_num_cpus,
            "entrypoint_num_gpus": entrypoint_num_gpus,
            "entrypoint_memory": _whole(entrypoint_memory),
            "entrypoint_resources": entrypoint_resources,
            "entrypoint_label_selector": entrypoint_label_selector,
            "max_retries": max_retries,
            "retry_delay": retry_delay,
            "secrets": secrets,
            "nonce": os.urandom(16).hex(),
        }
        try:
            submission = msgspec.convert(fields, Submission)
        except msgspec.ValidationError as error:
            raise TypeError(f"Bad argument of submit_job(): {error}.") from None
        submission.check()
        submission.runtime_env = self._ship({} if runtime_env is None else runtime_env)
        return str(self._call("POST", "/api/jobs/", msgspec.json.encode(submission))["job_id"])

    def stop_job(self, job_id: str) -> bool:
        """Ask a job in any state to stop, without waiting. Returns whether it was unfinished."""
        return bool(self._call("POST", f"{job_path(job_id)}/stop")["stopped"])

    def delete_job(self, job_id: str) -> bool:
        """Remove a job that has ended from the history, with its log."""
        return bool(self._call("DELETE", job_path(job_id))["deleted"])

    def get_job_info(self, job_id: str) -> JobDetails:
        """The job with this submission id, or whose driver has this job id."""
        return msgspec.json.decode(self._channel.call("GET", job_path(job_id)), type=JobDetails)

    def get_job_status(self, job_id: str) -> JobStatus:
        """The `status` of `get_job_info`."""
        return self.get_job_info(job_id).status

    def list_jobs(self) -> list[JobDetails]:
        """The submitted jobs, oldest first, and then the drivers that joined by themselves."""
        return msgspec.json.decode(self._channel.call("GET", "/api/jobs/"), type=list[JobDetails])

    def get_job_logs(self, job_id: str) -> str:
        """All that the job has printed so far."""
        return "".join(self._channel.read_log(job_id, follow=False))

    async def tail_job_logs(self, job_id: str) -> AsyncIterator[str]:
        """Yield the job's output from its start, as it comes, until the job has ended."""
        import asyncio

        pieces = self._channel.read_log(job_id, follow=True)
        while (text := await asyncio.to_thread(next, pieces, None)) is not None:
            if text:
                yield text

    def _call(self, method: str, path: str, body: bytes = b"") -> Any:
        return msgspec.json.decode(self._channel.call(method, path, body))

    def _ship(self, env: dict[str, Any]) -> dict[str, Any]:
        """Upload what the server lacks. The environment that comes back has URIs for paths."""
        envs.check("runtime_env", env)
        shipment = Shipment(env)
        for uri, archive in shipment.archives.items():
            path = "/api/packages/" + uri.replace("://", "/")
            try:
                self._channel.call("GET", path)
            except RequestError as error:
                if error.status != _NOT_FOUND:
                    raise
                starts = range(0, len(archive), CHUNK)
                self._channel.upload(
                    path, len(archive), (archive[at : at + CHUNK] for at in starts)
                )
        return envs.parse(shipment.env)


def _find_address() -> str:
    if given := os.environ.get("RAY_API_SERVER_ADDRESS"):
        return given
    return current.client.context.address if current.client else discovery.resolve_auto()


def _whole(size: object) -> object:
    """People write sizes such as 2e9."""
    return int(size) if isinstance(size, float) and size.is_integer() else size
