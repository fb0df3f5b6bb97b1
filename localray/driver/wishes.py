"""What `init` was asked for, as far as it concerns the job."""

from typing import NamedTuple


class Wishes(NamedTuple):
    namespace: str | None
    env: str
    actor_lifetime: str
    logging: str
    wants_output: bool
    coverage: str = ""
    search_path: tuple[str, ...] = ()  # For workers, ahead of the driver's import path.
    submission: str = ""
    secrets: dict[str, str] | None = None
