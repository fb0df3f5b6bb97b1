"""Makes processes run short of descriptors or of shared memory."""

import itertools
import os
import resource
from contextlib import contextmanager

from localray.client import current


@contextmanager
def descriptors_left(pid, count=0):
    """Lower a process's limit, so that it can open only so many more. It yields that limit.

    A hard limit cannot be raised again, so this lowers the soft one, and `pin_soft_limit` keeps
    localray from raising that.
    """
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    taken = {
        int(name)
        for name in os.listdir(f"/proc/{pid}/fd")
        if os.path.lexists(f"/proc/{pid}/fd/{name}")  # Not the listing's own.
    }
    free = (number for number in itertools.count() if number not in taken)
    limit = next(itertools.islice(free, count, None))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, usual[1]))
    try:
        yield limit
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)


def pin_soft_limit(monkeypatch, directory):
    """In this process, and in the runtimes that it starts, the soft limit acts as a hard one."""
    monkeypatch.setattr("resource.setrlimit", lambda *_: None)
    run_at_start(monkeypatch, directory, "import resource; resource.setrlimit = lambda *_: None")


def use_dev_shm(monkeypatch, directory):
    """New runtimes find a glibc with no memfd_create, so a test can limit their shared memory."""
    source = (
        "import ctypes; find = ctypes.CDLL.__getitem__\n"
        "ctypes.CDLL.__getitem__ = lambda lib, name: find(lib, name.replace('memfd', 'missing'))"
    )
    run_at_start(monkeypatch, directory, source)


def run_at_start(monkeypatch, directory, source):
    """Have each interpreter that is started from now on run `source` first."""
    (directory / "site").mkdir(exist_ok=True)
    with open(directory / "site" / "sitecustomize.py", "a") as file:
        print(source, file=file)
    monkeypatch.setenv("PYTHONPATH", str(directory / "site"))


def daemon_pid():
    return current.client.context.node.pid
