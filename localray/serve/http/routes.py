"""Which application a path belongs to."""

from __future__ import annotations

from collections.abc import Mapping

from localray.serve.specs import DeploymentID

ROUTES, HEALTH = "/-/routes", "/-/healthz"


class Routes:
    def __init__(self, table: Mapping[str, DeploymentID]) -> None:
        self.table = dict(table)
        longest_first = sorted(table, key=len, reverse=True)
        self._prefixes = [(prefix, prefix.rstrip("/") + "/") for prefix in longest_first]

    def match(self, path: str) -> str | None:
        """The longest prefix that is made of whole segments of the path."""
        if path not in (ROUTES, HEALTH):
            for prefix, with_slash in self._prefixes:
                if path.startswith(with_slash) or path == prefix:
                    return prefix
        return None
