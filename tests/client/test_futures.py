"""One future never holds up the others, and one that is given up leaves nothing behind."""

import signal
import sys
from concurrent import futures

import pytest

import localray as ray
from tests.support import PATIENCE, wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def after(gate, value):
    gate.pass_through()
    return value


@pytest.mark.parametrize("calls_before", range(6))
def test_a_future_completes_wherever_ctrl_c_lands_in_its_methods(gate, calls_before):
    future, seen = after.remote(gate, "value").future(), []

    def interrupt(frame, event, function):
        if event in ("call", "c_return"):
            seen.append(event)
            if len(seen) > calls_before:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        while True:
            future.done()
    gate.open()

    wait_until(future.done, "the future is done")
    assert future.result() == "value"


def test_a_callback_may_wait_for_another_future(gate):
    first, outcome = after.remote(gate, 1).future(), futures.Future()
    first.add_done_callback(lambda _: outcome.set_result(ray.put(2).future().result(PATIENCE)))

    gate.open()

    assert outcome.result(PATIENCE) == 2


def test_a_cancelled_future_leaves_its_pending_ref_and_wakes_its_waiters(gate):
    ref = after.remote(gate, None)
    given_up = [ref.future() for _ in range(10)]

    assert all(future.cancel() for future in given_up)

    assert not futures.wait(given_up, PATIENCE).not_done
    assert ref._entry.watchers == []
    gate.open()


class Fatal:
    def __reduce__(self):
        return sys.exit, (3,)


def test_a_future_holds_whatever_the_loading_of_its_value_raises():
    assert isinstance(ray.put(Fatal()).future().exception(PATIENCE), SystemExit)
    assert ray.put(1).future().result(PATIENCE) == 1
