"""Finds the cause of a gang's failure among the errors that it set off."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from localray.train.errors import WorkerGroupError
from localray.train.messages import Failed

# What gloo, NCCL, torch's store and the boosting libraries say when a peer has gone.
_ECHO = re.compile(
    r"(?=.*(gloo|nccl|c10d|Dist\w+Error|collective|socket))"
    r".*(closed by peer|reset by peer|broken pipe|remote process exited|failed to recv|read error"
    r"|poll error condition|poll hung up|the other end is likely closed)",
    re.IGNORECASE | re.DOTALL,
)
# This is what localray.util.collective says when a peer has gone.
_OWN_ECHO = re.compile(r"The collective group .* has failed\. Rank \d+.* (has died|was stopped) ")
_SEARCHED = 2000  # Only so many characters of a message are searched.


def is_echo(failure: Failed) -> bool:
    """Whether a failure only says that another rank has gone, and so is not the cause."""
    text = f"{type(failure.error).__name__}: {failure.error}"[:_SEARCHED]
    return bool(_ECHO.match(text) or _OWN_ECHO.search(text))


def error_of(failures: Mapping[int, Failed], note: str = "") -> WorkerGroupError:
    """Make one error of the ranks' failures, which are given in their order of arrival.

    The first cause is described in full, and the other causes get a line each.
    """
    causes = {rank: each for rank, each in failures.items() if not is_echo(each)} or failures
    (first, cause), *others = causes.items()
    ranks_by_summary: dict[str, list[int]] = {}
    for rank, failure in others:
        summary = f"{type(failure.error).__name__}: {failure.error}".partition("\n")[0]
        ranks_by_summary.setdefault(summary, []).append(rank)
    lines = [f"[Rank {first}] {cause.description}"]
    lines += [f"Then {name_ranks(ranks)}: {summary}" for summary, ranks in ranks_by_summary.items()]
    lines += [note] if note else []
    error = WorkerGroupError("\n".join(lines), {rank: each.error for rank, each in causes.items()})
    error.__cause__ = cause.error
    return error


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, sorted(ranks))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
