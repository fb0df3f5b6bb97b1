"""The requests of the Jobs API, over whatever carries them, and the way through a cluster."""

from __future__ import annotations

import codecs
import os
import time
from collections.abc import Iterable, Iterator
from urllib.parse import quote

import msgspec

from localray.cluster.admin import Admin
from localray.core.clock import now
from localray.core.text import byte_size
from localray.exceptions import AuthenticationError
from localray.job_submission.requests import LogPiece
from localray.protocol.messages import JobAnswer, JobCall
from localray.transport import discovery

CHUNK = 2**20  # The most in one request. Control's other work waits for no more at a time.
TIMEOUT = 120.0  # Seconds for an answer. Checking a large archive takes the longest.

_PATIENCE = 30.0  # Seconds for which a connection that has worked is tried again.
_LOG_WAIT = 1.0  # Seconds for which the server holds a request for output that is yet to come.


class RequestError(RuntimeError):
    """The job server has refused. Programs match on the first words, which are Ray's."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason

    def __str__(self) -> str:
        return f"Request failed with status code {self.status}: {self.reason}"


class Channel:
    """Each request has a connection of its own, so there is nothing to close or to share."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._has_worked = False

    def exchange(self, method: str, path: str, body: bytes) -> JobAnswer:
        """One try. Raises OSError if no answer came."""
        raise NotImplementedError

    def may_return(self) -> bool:
        """Whether a lost connection may be the fault of the network."""
        return True

    def call(self, method: str, path: str, body: bytes = b"") -> bytes:
        """Every request is safe to repeat, so a dropped connection is only a delay."""
        check_size(len(body))
        deadline, delay = 0.0, 0.02
        while True:
            try:
                answer = self.exchange(method, path, body)
                break
            except OSError as error:
                deadline = deadline or now() + _PATIENCE
                is_final = isinstance(error, AuthenticationError) or not self.may_return()
                if is_final or not self._has_worked or now() > deadline:
                    raise
            time.sleep(delay := min(2 * delay, 1.0))
        self._has_worked = True
        if answer.status != 200:
            raise RequestError(answer.status, answer.body.decode(errors="replace"))
        return answer.body

    def upload(self, path: str, size: int, chunks: Iterable[bytes]) -> None:
        id, offset = os.urandom(8).hex(), 0
        for chunk in chunks:
            self.call("PUT", f"{path}?upload={id}&offset={offset}&size={size}", chunk)
            offset += len(chunk)

    def read_log(self, job_id: str, *, follow: bool) -> Iterator[str]:
        """It yields "" while nothing comes, so that no step takes long."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        path, offset, size = f"{job_path(job_id)}/output?wait={_LOG_WAIT * follow}", 0, 0
        while True:
            piece = msgspec.json.decode(self.call("GET", f"{path}&offset={offset}"), type=LogPiece)
            if missed := piece.end - len(piece.data) - offset:
                yield f"[The {missed:,} bytes of output before this are no longer kept.]\n"
            yield decoder.decode(piece.data, piece.is_last)
            offset, size = piece.end, size or piece.size  # A job may write faster than we read.
            if piece.is_last or (not follow and (offset >= size or not piece.data)):
                return


class ClusterChannel(Channel):
    """Control passes each request on, so whoever may join the cluster may use it."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._has_its_head_here = bool(discovery.directory_at(address))

    def exchange(self, method: str, path: str, body: bytes) -> JobAnswer:
        with Admin(self.address) as admin:
            answer = admin.ask(JobCall(method, path, body), TIMEOUT)
        assert answer, "a request that may start the job server has an answer"
        return answer

    def may_return(self) -> bool:
        return not self._has_its_head_here


def job_path(job_id: str) -> str:
    if not isinstance(job_id, str):
        raise TypeError(f"job_id must be a str, as submit_job() returns, but got {job_id!r}.")
    if not job_id:
        raise ValueError("job_id is empty. Give what submit_job() has returned.")
    return f"/api/jobs/{quote(job_id, safe='', errors='replace')}"


def check_size(size: int) -> None:
    if size > CHUNK:
        raise RequestError(
            413,
            f"The request has {byte_size(size)}, and the limit is {byte_size(CHUNK)}. Put "
            "large values in files of the job's working_dir.",
        )
