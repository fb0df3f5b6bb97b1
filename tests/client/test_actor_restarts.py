"""Restarting actors, and retrying their calls."""

import gc
import os
import signal

import numpy as np
import pytest

import localray as ray
from localray.exceptions import ActorDiedError, ActorUnavailableError, RayActorError
from tests.in_workers.restarts import AsyncJournal, Journal
from tests.support import wait_for_exit, wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def start(*entries, cls=Journal, **options):
    return ray.remote(cls).options(**options).remote(*entries)


def answering_pid(actor):
    def ask():
        try:
            return ray.get(actor.pid.remote())
        except ActorUnavailableError:
            return None

    return wait_until(ask, "the actor answers")


def crash(actor):
    pid = answering_pid(actor)
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)
    return pid


def test_a_restart_runs_the_constructor_again_in_a_new_process():
    journal = start("first", max_restarts=1, name="journal")
    assert ray.get(journal.add.remote("lost")) == ["first", "lost"]
    assert ray.get(journal.was_restarted.remote()) is False

    old = crash(journal)

    assert answering_pid(journal) != old
    assert ray.get(ray.get_actor("journal").add.remote("second")) == ["first", "second"]
    assert ray.get(journal.was_restarted.remote()) is True


@pytest.mark.parametrize("max_restarts", [0, 2])
def test_an_actor_stays_dead_once_its_restarts_are_spent(gate, max_restarts):
    journal = start(max_restarts=max_restarts, max_task_retries=-1)

    with pytest.raises(ActorDiedError):
        ray.get(journal.crash.remote(gate, times=99))

    assert len(set(gate.arrivals())) == max_restarts + 1
    with pytest.raises(ActorDiedError):
        ray.get(journal.pid.remote())


def test_by_default_a_call_runs_at_most_once(gate):
    journal = start(max_restarts=1)

    with pytest.raises(RayActorError):
        ray.get(journal.crash.remote(gate, times=1))

    assert answering_pid(journal) not in gate.arrivals()
    assert len(gate.arrivals()) == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"max_concurrency": 2}, {"cls": AsyncJournal}],
    ids=["plain", "threaded", "async"],
)
def test_a_call_with_retries_survives_crashes(gate, options):
    journal = start(max_restarts=-1, max_task_retries=-1, **options)

    assert ray.get(journal.crash.remote(gate, times=2)) == 3


def test_a_call_that_spends_its_retries_fails_while_the_actor_lives_on(gate):
    journal = start(max_restarts=-1, max_task_retries=1)

    with pytest.raises(RayActorError):
        ray.get(journal.crash.remote(gate, times=99))

    assert answering_pid(journal) not in gate.arrivals()
    assert len(gate.arrivals()) == 2


def test_retried_calls_keep_their_order_and_finished_ones_are_not_repeated(gate):
    journal = start(max_restarts=1, max_task_retries=-1)
    ray.get(journal.add.remote("finished"))
    journal.hold.remote(gate)
    for n in range(20):
        journal.add.remote(n)
    [pid] = gate.wait_for_arrivals()

    os.kill(pid, signal.SIGKILL)
    for n in range(20, 40):
        last = journal.add.remote(n)
    gate.wait_for_arrivals(2)
    gate.open()

    assert ray.get(last) == list(range(40))


def test_during_a_restart_only_calls_with_retries_wait(gate):
    class SlowToRestart(Journal):
        def __init__(self):
            if self.was_restarted():
                gate.pass_through()

    journal = start(cls=SlowToRestart, max_restarts=1)
    crash(journal)
    [restarted] = gate.wait_for_arrivals()

    with pytest.raises(ActorUnavailableError, match="is unavailable"):
        ray.get(journal.pid.remote(), timeout=10)
    patient = journal.pid.options(max_task_retries=-1).remote()
    gate.open()
    assert ray.get(patient) == restarted


def test_a_crash_in_the_constructor_is_restarted(gate):
    class Shaky(Journal):
        def __init__(self):
            self.crash(gate, times=1)

    journal = start(cls=Shaky, max_restarts=1)

    assert answering_pid(journal) == gate.arrivals()[1]


def test_an_exception_in_the_constructor_of_a_restart_is_final():
    class OnlyOnce(Journal):
        def __init__(self):
            if self.was_restarted():
                raise KeyError("not twice")

    journal = start(cls=OnlyOnce, max_restarts=-1, max_task_retries=-1)
    crash(journal)

    with pytest.raises(ActorDiedError, match="not twice"):
        ray.get(journal.pid.remote())


def test_kill_is_final_unless_a_restart_is_allowed():
    journal = start(max_restarts=-1, max_task_retries=-1)
    first = answering_pid(journal)

    ray.kill(journal, no_restart=False)
    wait_for_exit(first)
    second = answering_pid(journal)
    ray.kill(journal)
    wait_for_exit(second)

    assert second != first
    with pytest.raises(ActorDiedError):
        ray.get(journal.pid.remote())


def test_a_kill_that_allows_a_restart_needs_max_restarts():
    journal = start()
    pid = answering_pid(journal)

    ray.kill(journal, no_restart=False)

    wait_for_exit(pid)
    with pytest.raises(ActorDiedError):
        ray.get(journal.pid.remote())


def test_a_handle_in_another_process_follows_the_restart():
    journal = start(max_restarts=1, max_task_retries=-1)
    holder = start(journal)

    def ask(self):
        return ray.get(self.entries[0].pid.remote())

    before = ray.get(holder.__ray_call__.remote(ask))
    crash(journal)

    assert ray.get(holder.__ray_call__.remote(ask)) == answering_pid(journal) != before


def test_a_restart_gets_constructor_arguments_that_the_caller_dropped():
    journal = start(
        ray.put(np.arange(100_000)),
        ray.remote(lambda: "computed").remote(),
        [ray.put("nested")],
        max_restarts=1,
        max_task_retries=-1,
    )
    # With the actor's own copies gone too, only the runtime holds the arguments.
    ray.get(journal.__ray_call__.remote(lambda self: self.entries.clear()))
    gc.collect()

    crash(journal)

    array, computed, [nested], _ = ray.get(journal.add.remote(None))
    assert np.array_equal(array, np.arange(100_000))
    assert (computed, ray.get(nested)) == ("computed", "nested")


def test_exceptions_are_not_retried_by_default(gate):
    journal = start(max_task_retries=3)

    with pytest.raises(KeyError):
        ray.get(journal.raise_in_turn.remote(gate, KeyError()))

    assert len(gate.arrivals()) == 1


def test_retry_exceptions_retries_the_listed_types_in_the_same_process(gate):
    journal = start(max_task_retries=5)
    method = journal.raise_in_turn.options(retry_exceptions=[LookupError])

    with pytest.raises(ZeroDivisionError):
        ray.get(method.remote(gate, KeyError(), IndexError(), ZeroDivisionError()))

    assert gate.arrivals() == [answering_pid(journal)] * 3


def test_retries_of_a_call_override_the_method_which_overrides_the_actor(new_gate):
    class Stubborn:
        @ray.method(retry_exceptions=True)
        def inherits(self, attempts):
            raise KeyError(attempts.arrive())

        @ray.method(retry_exceptions=True, max_task_retries=2)
        def overrides(self, attempts):
            raise KeyError(attempts.arrive())

    def count_attempts(method):
        with pytest.raises(KeyError) as caught:
            ray.get(method.remote(new_gate()))
        return caught.value.cause.args[0]

    actor = start(cls=Stubborn, max_task_retries=1)

    assert count_attempts(actor.inherits) == 2
    assert count_attempts(actor.overrides) == 3
    assert count_attempts(actor.overrides.options(max_task_retries=3)) == 4
    assert count_attempts(actor.overrides.options(max_task_retries=0)) == 1


def test_crashes_and_exceptions_draw_on_the_same_retries(gate):
    class Unlucky(Journal):
        @ray.method(retry_exceptions=True, max_task_retries=2)
        def run(self):
            raise KeyError(self.crash(gate, times=1))

    actor = start(cls=Unlucky, max_restarts=1)

    with pytest.raises(KeyError):
        ray.get(actor.run.remote())

    assert len(gate.arrivals()) == 3
