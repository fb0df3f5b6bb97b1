"""What `init` returns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping

from localray.core.version import __version__


class RayContext(Mapping[str, str]):
    """Facts about the connection, as a mapping. Leaving it as a context manager shuts down."""

    python_version = "{}.{}.{}".format(*sys.version_info)
    ray_version = __version__

    def __init__(
        self, address_info: dict[str, str], shutdown: Callable[[], None], dashboard_url: str | None
    ) -> None:
        self.address_info = address_info
        self.dashboard_url = dashboard_url
        self._shutdown = shutdown

    def disconnect(self) -> None:
        self._shutdown()

    def __enter__(self) -> RayContext:
        return self

    def __exit__(self, *_: object) -> None:
        self._shutdown()

    def __getitem__(self, key: str) -> str:
        return self.address_info[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.address_info)

    def __len__(self) -> int:
        return len(self.address_info)

    def __repr__(self) -> str:
        return f"RayContext(address={self['address']!r}, localray={self.ray_version!r})"
