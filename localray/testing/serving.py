"""What the fixture `localray_serve` gives a test."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from localray import serve
from localray.core import real_ray


@dataclass(frozen=True)
class Served:
    """A running application."""

    url: str | None  # With its route prefix, and no slash at the end. None if it has no route.
    handle: Any  # To its ingress.


class Server:
    """Serve, on a port of its own. Calling it is `serve.run`."""

    def __init__(self, http_options: Mapping[str, Any]) -> None:
        if real_ray.is_engine():  # Ray cannot say which port it has picked.
            with socket.create_server(("127.0.0.1", 0)) as free:
                options = {"port": free.getsockname()[1], **http_options}
            serve.start(http_options=options)
            scheme = "https" if options.get("ssl_certfile") else "http"
            self.url = f"{scheme}://127.0.0.1:{options['port']}"
        else:
            serve.start(http_options={"port": 0, **http_options})
            self.url = serve.get_url()

    def __call__(
        self, application: Any, *, route_prefix: str | None = "/", **options: Any
    ) -> Served:
        handle = serve.run(application, route_prefix=route_prefix, **options)
        return Served(route_prefix and self.url + route_prefix.rstrip("/"), handle)
