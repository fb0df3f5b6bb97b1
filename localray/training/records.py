"""What the stored records of an experiment and of a run have in common."""

from __future__ import annotations

from typing import Any

Json = dict[str, Any]

SNAPSHOT_PREFIX = "experiment_state-"  # A directory with such a file belongs to Tune.

# What reading a record raises if its content is not as it was written.
SIGNS_OF_DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    NotImplementedError,
    RecursionError,
    TypeError,
    ValueError,
)


def plain_name(name: Any) -> str:
    """Stored names are joined to paths that get deleted, so none may lead out of its directory."""
    if not isinstance(name, str) or "/" in name or name in ("", ".", ".."):
        raise ValueError(f"{name!r} is not a plain file name")
    return name
