"""A real PostgreSQL server on loopback. A test module gets its fixture by importing `postgres`."""

import functools
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile

import pytest

from tests.support import PATIENCE, wait_until


@pytest.fixture
def postgres():
    """A function that opens a connection to an empty database."""
    psycopg = pytest.importorskip("psycopg")
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    if not found:
        pytest.skip("needs PostgreSQL")
    programs = os.path.dirname(os.path.realpath(found))
    user = "nobody" if os.getuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, socket.socket() as reserved:
        if user:
            shutil.chown(directory, user)
        run = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL}
        create = [f"{programs}/initdb", "--no-sync", "--auth=trust", "--username=test"]
        subprocess.run([*create, "--encoding=UTF8", "--locale=C", "db"], check=True, **run)
        # A bound socket that does not listen keeps the port from others, but not from the server.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        serve = [f"{programs}/postgres", "-D", "db", "-F", "-h", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen([*serve, "-k", ""], **run) as server:
            connect = functools.partial(
                psycopg.connect, host="127.0.0.1", port=port, user="test", dbname="postgres"
            )

            def is_ready():
                assert server.poll() is None, "PostgreSQL has ended"
                try:
                    connect().close()
                except psycopg.OperationalError:
                    return False
                return True

            try:
                wait_until(is_ready, "PostgreSQL accepts connections")
                yield connect
            finally:
                server.send_signal(signal.SIGINT)
                server.wait(PATIENCE)
