"""A wait ends, even if its deadline passes while the waiting thread is awake."""

import threading
from queue import Empty

import pytest

from localray.core.wake_queue import WakeQueue
from tests.support import PATIENCE, run_driver

PRELUDE = """
    import multiprocessing, signal, time
    import localray as ray
    from localray.util.multiprocessing import Pool

    ray.init(num_cpus=2)
    never = ray.remote(time.sleep).remote(3600)
"""
WAITS = {
    "get": "ray.get(never, timeout=timeout)",
    "get of a list": "ray.get([never, never], timeout=timeout)",
    "wait": "assert not ray.wait([never], timeout=timeout)[0]; raise TimeoutError",
    "imap": "results.next(timeout)",
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_timeout_expires_at_once_and_during_a_signal_handler(tmp_path, wait):
    source = f"""{PRELUDE}
    results = Pool(1).imap_unordered(time.sleep, [3600])

    def expires(timeout):
        try:
            {WAITS[wait]}
        except (TimeoutError, multiprocessing.TimeoutError):
            return True

    print(all(expires(timeout) for timeout in (0, 1e-6, 1e-5) * 2000))
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.3))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    print(expires(0.2))
    """

    assert run_driver(tmp_path, source)[0] == "True\nTrue\n"


def test_a_bell_hands_over_all_that_many_threads_put_in_their_order():
    wakeups = WakeQueue()

    def ring(name):
        for number in range(5000):
            wakeups.put((name, number))

    threads = [threading.Thread(target=ring, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    heard = [wakeups.get(PATIENCE) for _ in range(15_000)]
    for thread in threads:
        thread.join()

    for name in "abc":
        assert [number for each, number in heard if each == name] == list(range(5000))
    with pytest.raises(Empty):
        wakeups.get(0)
