"""The bodies that client and server exchange, apart from the models."""

from __future__ import annotations

import re
from typing import Any

import msgspec

from localray.core import labels, resources
from localray.core.text import check_name
from localray.shipping import runtime_env

_ID = re.compile(r"[^/\s]{1,256}")
_LONGEST_DELAY = 86_400


class Submission(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The body of `POST /api/jobs/`. The fields from `max_retries` on are not Ray's."""

    entrypoint: str
    submission_id: str | None = None
    job_id: str | None = None  # The old name of `submission_id`.
    runtime_env: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    entrypoint_num_cpus: float | None = None
    entrypoint_num_gpus: float | None = None
    entrypoint_memory: int | None = None
    entrypoint_resources: dict[str, float] | None = None
    entrypoint_label_selector: dict[str, str] | None = None
    max_retries: int = 0
    retry_delay: float = 1.0
    secrets: dict[str, str] | None = None
    nonce: str = ""  # A request that is sent again has the same one, and makes no second job.

    def check(self) -> None:
        """Raises TypeError or ValueError. The types of the fields are msgspec's to check."""
        check_name("entrypoint", self.entrypoint.strip())
        if "\0" in self.entrypoint:
            raise ValueError("entrypoint has a NUL character, which no command can.")
        id = self.job_id if self.submission_id is None else self.submission_id
        if id is not None and not (_ID.fullmatch(id) and id.isprintable() and id.strip(".")):
            raise ValueError(
                "submission_id is a part of URLs, so it must have from 1 to 256 characters, with "
                f"no slash or space and not only dots. Got {id!r:.300}."
            )
        runtime_env.check("runtime_env", self.runtime_env or {})
        resources.check_amount("entrypoint_num_cpus", self.entrypoint_num_cpus or 0)
        resources.check_gpus("entrypoint_num_gpus", self.entrypoint_num_gpus or 0)
        resources.check_amount("entrypoint_memory", self.entrypoint_memory or 0)
        resources.check_custom("entrypoint_resources", self.entrypoint_resources or {})
        labels.parse_selector("entrypoint_label_selector", self.entrypoint_label_selector or {})
        if self.max_retries < 0:
            raise ValueError(f"max_retries cannot be negative, but got {self.max_retries}.")
        if not 0 <= self.retry_delay <= _LONGEST_DELAY:
            raise ValueError(
                f"retry_delay must be from 0 to {_LONGEST_DELAY:,} seconds, but got "
                f"{self.retry_delay}."
            )
        for name, value in (self.secrets or {}).items():
            if not name.isidentifier():  # The error leaves it out, as it may be the secret.
                raise ValueError("The keys of secrets must be names of variables, such as API_KEY.")
            if "\0" in value:
                raise ValueError(f"The secret {name} has a NUL character, which no variable can.")

    def needs(self) -> dict[str, float]:
        """The resources that are booked while the entrypoint runs."""
        amounts = {
            resources.CPU: self.entrypoint_num_cpus,
            resources.GPU: self.entrypoint_num_gpus,
            resources.MEMORY: self.entrypoint_memory,
            **(self.entrypoint_resources or {}),
        }
        return {name: amount for name, amount in amounts.items() if amount}


class LogPiece(msgspec.Struct):
    """The answer to `GET /api/jobs/ID/output`."""

    data: bytes
    end: int  # The offset to go on from.
    size: int  # The offset at which the log ends for now.
    is_last: bool  # The job has ended, and nothing follows.
