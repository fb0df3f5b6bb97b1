"""The lock that keeps a second run out, on file systems with flock and without."""

import errno
import fcntl
import os

import pytest

from localray import tune
from localray.training.lock import locked
from tests.support import run_driver

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")

DIES_HOLDING_IT = """
    import errno, fcntl, os
    from localray.training.lock import locked

    def missing(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    fcntl.flock = missing
    with locked(".", "it"):
        os._exit(0)
"""


@pytest.fixture
def without_flock(monkeypatch, tmp_path):
    """As on Lustre that is mounted without the option."""
    flock = fcntl.flock

    def missing_here(file, operation):
        descriptor = file if isinstance(file, int) else file.fileno()
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(tmp_path)):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", missing_here)


def test_without_flock_a_run_works(fit, without_flock):
    assert fit(lambda config: {"a": 1})[0].metrics["a"] == 1


def test_without_flock_a_second_run_is_kept_out(tmp_path, without_flock):
    pytest.importorskip("filelock", minversion="4.1")  # Earlier ones remove the holder's marker.

    with (
        locked(str(tmp_path), "it"),
        pytest.raises(tune.TuneError, match=r"in use by another run \(pid"),
        locked(str(tmp_path), "it"),
    ):
        pass


def test_without_flock_a_dead_process_keeps_nobody_out(tmp_path, without_flock):
    run_driver(tmp_path, DIES_HOLDING_IT)

    with locked(str(tmp_path), "it"):
        assert f"pid {os.getpid()} " in (tmp_path / ".lock-holder").read_text()


def test_the_first_release_and_this_one_exclude_each_other(tmp_path):
    def lock_as_released():
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with open(tmp_path / ".lock", "a+") as file:
        lock_as_released()
        with pytest.raises(tune.TuneError, match="in use"), locked(str(tmp_path), "it"):
            pass
    with (
        locked(str(tmp_path), "it"),
        open(tmp_path / ".lock", "a+") as file,
        pytest.raises(BlockingIOError),
    ):
        lock_as_released()
