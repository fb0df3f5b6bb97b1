"""`serve run --reload`.

Each version of the code is deployed by a new process, as a new job. So neither that process nor
any of its workers has a module of an earlier version, and a `working_dir` is packed anew.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from importlib.util import cache_from_source
from multiprocessing.connection import Connection, Pipe
from threading import Thread
from typing import Any

import click
import watchfiles

from localray.cli import serving
from localray.driver import session
from localray.serve import client

_TICK_MS = 100
# Any file would be too many, since an application may write logs or a database beside its code.
_SUFFIXES = (".py", ".toml", ".yaml", ".yml")


def run_and_reload(
    order: serving.Order, address: str | None, init_options: Mapping[str, Any]
) -> None:
    plan = order.plan()  # A mistake in the command is found before anything starts.
    address = session.init(address, **init_options)["address"]
    with (
        serving.removing_afterwards(plan) as names,
        closing(_watch(order)) as ticks,
        closing(_Reloader(order, address, names)) as reloader,
    ):
        reloader.deploy(next(ticks))  # The watch has begun, so no edit is missed.
        looked = time.monotonic()
        for changed in ticks:
            reloader.check()
            if changed:
                click.echo(f"Reloading, since {os.path.relpath(changed[0])} has changed.")
                reloader.deploy(changed)
            elif reloader.live and time.monotonic() > looked + serving.WATCH_INTERVAL:
                looked = time.monotonic()
                if not client.is_running():
                    return click.echo("Serve was shut down.")


class _Reloader:
    def __init__(self, order: serving.Order, address: str, names: list[str]) -> None:
        self._order = order
        self._address = address
        self._names = names
        self._attempts = 0
        self._starting: _Version | None = None
        self.live: _Version | None = None

    def deploy(self, changed: list[str]) -> None:
        """A version that is still starting is given up, since it may never be done."""
        _close(self._starting)
        _forget_bytecode(changed)
        self._attempts += 1
        self._starting = _Version(self._order, self._address)

    def check(self) -> None:
        if not (self._starting and self._starting.has_answered()):
            return
        if (deployed := self._starting.deployed_names()) is not None:
            self._names += deployed
            self.live, self._starting = self._starting, self.live
        elif self._attempts == 1:
            raise SystemExit(1)
        else:
            click.echo("The reload has failed. What was being served still is.", err=True)
        _close(self._starting)
        self._starting = None

    def close(self) -> None:
        _close(self._starting)
        _close(self.live)


def _watch(order: serving.Order) -> Generator[list[str], None, None]:
    """Yields the files that have changed, at once, and nothing at every tick."""
    environment = order.environment()
    places = [order.app_dir, environment.get("working_dir"), *environment.get("py_modules", ())]
    directories = {os.path.realpath(place) for place in places if place and os.path.isdir(place)}
    files = {os.path.realpath(f) for f in (order.is_file and order.target, order.runtime_env) if f}
    is_unignored = watchfiles.DefaultFilter()

    def matters(change: watchfiles.Change, path: str) -> bool:
        is_inside = any(path.startswith(directory + os.sep) for directory in directories)
        return path in files or (
            is_inside and path.endswith(_SUFFIXES) and is_unignored(change, path)
        )

    # An editor may replace a file when it saves, which only its directory shows.
    for changes in watchfiles.watch(
        *directories | set(map(os.path.dirname, files)),
        watch_filter=matters,
        rust_timeout=_TICK_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield sorted(path for _, path in changes)


def _forget_bytecode(paths: list[str]) -> None:
    """Python trusts it if the source has the same size and was saved within the same second."""
    for path in paths:
        with suppress(OSError):
            os.unlink(cache_from_source(path))


class _Version:
    """The process that deploys one version. It stays, to show what the replicas print."""

    def __init__(self, order: serving.Order, address: str) -> None:
        self._link, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._link.send((order, address))

    def has_answered(self) -> bool:
        return self._link.poll()

    def deployed_names(self) -> list[str] | None:
        """None if it has failed, and said why."""
        try:
            names: list[str] = self._link.recv()
        except (EOFError, OSError):
            return None
        return names

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._link.close()


def _close(version: _Version | None) -> None:
    if version:
        version.close()


def _deploy_and_stay(link: Connection[Any, Any]) -> None:
    def end_with_watcher() -> None:
        link.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, lambda *_: None)  # The watcher gets Ctrl-C too, and ends this.
    order, address = link.recv()
    watcher = Thread(target=end_with_watcher, daemon=True)
    watcher.start()
    try:
        with serving.reporting():
            link.send(serving.deploy(order, address))
            watcher.join()
    except click.ClickException as error:
        error.show()


if __name__ == "__main__":
    _deploy_and_stay(Connection(int(sys.argv[1])))
