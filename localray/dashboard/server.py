"""Serves the page and its data, to whoever is on this machine and knows the token.

A server with no token serves the metrics instead, and nothing else.
"""

import json
import os
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from urllib.parse import parse_qsl

import msgspec

from localray.cluster.admin import Admin
from localray.core.loopback import is_loopback_host
from localray.dashboard import (
    events,
    jobs,
    logs,
    nodes,
    prometheus,
    published,
    store,
    timeline,
    work,
)
from localray.dashboard.view import Question, Sources
from localray.driver.dashboard import SETTINGS

_FILES = {
    "": ("index.html", "text/html"),
    "logs.js": ("logs.js", "text/javascript"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
    "tables.js": ("tables.js", "text/javascript"),
    "timeline.js": ("timeline.js", "text/javascript"),
}
_VIEWS: dict[str, Callable[[Question], object]] = {
    "events": events.view,
    "jobs": jobs.view,
    "logs": logs.view,
    "nodes": nodes.view,
    "published": published.view,
    "store": store.view,
    "timeline": timeline.view,
    "work": work.view,
}

_LOOPBACKS = "127.0.0.1", "::1"
_HEADERS = {
    "Cache-Control": "no-store",
    # With trusted types, the browser itself refuses to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve(admin: Admin, listener: socket.socket, token: str | None, jobs: bool = False) -> None:
    """Returns when the cluster has ended. With `jobs`, the port serves the Jobs API too."""
    server = _Server(listener, admin.address, token)
    server.cluster_token = admin.access.token if jobs else b""
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
    with suppress(ConnectionError):
        while True:
            admin.receive(3600)


def run_included(lifeline: socket.socket, listener: socket.socket) -> None:
    """The process that `driver/dashboard.py` launches."""

    def end_with_launcher() -> None:
        with suppress(OSError):
            lifeline.recv(1)
        os._exit(0)

    settings = json.loads(os.environ.pop(SETTINGS))
    with Admin(settings["address"]) as admin:
        lifeline.sendall(b".")
        if not settings["detached"]:
            threading.Thread(target=end_with_launcher, daemon=True).start()
        serve(admin, listener, settings["token"], settings["jobs"])


class _Server(socketserver.ThreadingTCPServer):
    """Not `HTTPServer`, which looks up its own name in the DNS."""

    daemon_threads = True
    cluster_token = b""  # Only for the Jobs API, whose key comes from it.

    def __init__(self, listener: socket.socket, cluster: str, token: str | None) -> None:
        socketserver.BaseServer.__init__(self, listener.getsockname(), _Handler)
        self.socket = listener
        self.cluster = cluster
        self.token = token
        self.sources = Sources()
        # Other hosts may know this one by any name, and only the metrics are offered to them.
        self.takes_any_name = token is None and listener.getsockname()[0] not in _LOOPBACKS


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):  # The tab was closed.
            super().handle()

    def parse_request(self) -> bool:
        """Returns whether the request is still to be answered. The Jobs API has its own checks."""
        if not super().parse_request():
            return False
        if is_for_jobs := bool(self.server.cluster_token and self.path.startswith("/api/")):
            from localray.jobs import rest

            rest.answer(self, self.server.cluster, self.server.cluster_token)
        return not is_for_jobs

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        token, slash, name = path.removeprefix("/").partition("/")
        if not (self.server.takes_any_name or is_loopback_host(self.headers.get("Host", ""))):
            self._refuse(HTTPStatus.FORBIDDEN, "Address this server as 127.0.0.1 or localhost.")
        elif self.server.token is None:
            self._answer_prometheus(path)
        elif not secrets.compare_digest(token.encode(), self.server.token.encode()):
            self._refuse(HTTPStatus.FORBIDDEN, "Open the whole URL that localray printed.")
        elif not slash:  # The page's links are relative.
            self._send(HTTPStatus.FOUND, "text/plain", b"", Location=f"/{token}/")
        elif name in _FILES:
            file, type = _FILES[name]
            content = (files("localray.dashboard") / "page" / file).read_bytes()
            self._send(HTTPStatus.OK, type, content)
        elif name in _VIEWS:
            self._answer(name, dict(parse_qsl(query)))
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "The dashboard has no such page.")

    def log_message(self, format: str, *args: object) -> None:
        """Each line would hold the token."""

    def _answer(self, view: str, parameters: dict[str, str]) -> None:
        try:
            # A connection each, so that a frozen node holds up only the views that ask it.
            with Admin(self.server.cluster) as admin:
                answer = _VIEWS[view](Question(admin, self.server.sources, parameters))
        except ValueError as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except OSError as error:
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        except Exception as error:  # Or else the page would say that it is disconnected.
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, f"The dashboard has a bug: {error!r}")
            raise
        else:
            self._send(HTTPStatus.OK, "application/json", msgspec.json.encode(answer))

    def _answer_prometheus(self, path: str) -> None:
        if path not in ("/", "/metrics"):
            return self._refuse(HTTPStatus.NOT_FOUND, "The metrics are at /metrics.")
        try:
            with Admin(self.server.cluster) as admin:
                text = prometheus.render(self.server.sources.metrics.get(admin.ask))
        except OSError as error:
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        else:
            self._send(HTTPStatus.OK, prometheus.MEDIA_TYPE, text.encode())

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(status, "text/plain", reason.encode(errors="replace"))

    def _send(self, status: HTTPStatus, type: str, body: bytes, **headers: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
