"""Retries, cancels and limits of an actor's calls, when there are many or they overlap."""

import asyncio
import os
import threading

import pytest

import localray as ray
from localray.client import current
from localray.exceptions import ActorDiedError, PendingCallsLimitExceeded, TaskCancelledError
from localray.worker import mailbox
from tests.support import PATIENCE, wait_until

pytestmark = pytest.mark.usefixtures("runtime")


class Account:
    payments = 0

    def hold(self, gate):
        gate.pass_through()

    def pay(self):
        self.payments += 1

    def count(self):
        return self.payments

    def cancels_kept(self):
        return len(current.client.context.cancelled)


class AsyncAccount(Account):
    async def hold(self, gate):
        await asyncio.to_thread(gate.pass_through)


@pytest.mark.parametrize(
    "cls",
    [
        ray.remote(Account),
        ray.remote(concurrency_groups={"other": 1})(Account),
        ray.remote(max_concurrency=1)(AsyncAccount),
    ],
    ids=["plain", "threaded", "async"],
)
def test_no_cancelled_call_runs_however_many_there_are(gate, cls):
    account = cls.remote()
    account.hold.remote(gate)
    gate.wait_for_arrivals()
    refs = [account.pay.remote() for _ in range(10_100)]
    ray.nodes()  # They have all been sent by the time that this is answered.

    for ref in refs:
        ray.cancel(ref)
    assert not ray.wait(refs, num_returns=len(refs), timeout=PATIENCE)[1]
    gate.open()

    with pytest.raises(TaskCancelledError):
        ray.get(refs[0])
    assert ray.get(account.count.remote()) == 0
    assert ray.get(account.cancels_kept.remote()) == 0


def test_a_cancel_that_comes_after_the_reply_is_forgotten():
    account = ray.remote(Account).remote()

    for _ in range(200):
        ray.cancel(ref := account.pay.remote())
        ray.wait([ref])

    wait_until(lambda: not ray.get(account.cancels_kept.remote()), "no cancel is kept")


def test_a_call_whose_reply_is_waiting_to_be_read_keeps_it_when_cancelled(gate):
    account = ray.remote(Account).remote()
    ref = account.hold.remote(gate)
    gate.wait_for_arrivals()
    client = current.client
    (route,) = client.actors.watched.values()
    connection = route.channel()[0]
    client.control.block(lambda finish: finish(connection.mute()))
    gate.open()
    ray.get(ray.remote(lambda: ray.get(account.count.remote())).remote())  # So it has replied.

    ray.cancel(ref)

    assert ray.get(ref) is None


def test_a_retry_may_start_while_the_thread_of_the_last_attempt_is_still_replying():
    @ray.remote(max_concurrency=2, max_task_retries=1)
    class Fetcher:
        def __init__(self):
            self.attempts, self.retried = 0, threading.Event()
            reply = mailbox.Channel.reply

            def reply_and_linger(channel, batch):
                reply(channel, batch)
                self.retried.wait(PATIENCE)

            mailbox.Channel.reply = reply_and_linger

        @ray.method(retry_exceptions=True)
        def fetch(self):
            self.attempts += 1
            if self.attempts == 1:
                raise ConnectionError
            self.retried.set()
            return self.attempts

    fetcher = Fetcher.remote()

    assert [ray.get(fetcher.fetch.remote(), timeout=PATIENCE) for _ in range(4)] == [2, 3, 4, 5]


@pytest.mark.parametrize("cls", [Account, AsyncAccount])
def test_an_actor_whose_thread_fails_outside_user_code_ends_and_says_why(capfd, cls):
    def break_replies(_):
        def reply(channel, batch):
            raise MemoryError("no room for a reply")

        mailbox.Channel.reply = reply

    account = ray.remote(max_concurrency=2)(cls).remote()

    with pytest.raises(ActorDiedError):
        ray.get(account.__ray_call__.remote(break_replies), timeout=PATIENCE)
    wait_until(lambda: "no room for a reply" in capfd.readouterr().err, "the cause is shown")


def test_calls_are_answered_when_a_method_cancels_every_task_of_its_loop(gate):
    @ray.remote
    class Sweeper(Account):
        async def sweep(self):
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    sweeper = Sweeper.remote()
    sweeper.hold.remote(gate)  # It blocks the loop, so that the next calls start together.
    gate.wait_for_arrivals()
    refs = [sweeper.sweep.remote(), *(sweeper.pay.remote() for _ in range(5))]
    ray.nodes()
    gate.open()

    ray.get(refs, timeout=PATIENCE)
    assert ray.get(sweeper.count.remote()) == 5


def test_a_call_waits_through_the_crash_of_a_first_constructor(gate):
    @ray.remote(max_restarts=2)
    class Shaky(Account):
        def __init__(self):
            if gate.arrive() < 3:
                os._exit(1)

    assert ray.get(Shaky.remote().count.remote(), timeout=PATIENCE) == 0


def test_max_pending_calls_has_room_as_soon_as_a_result_can_be_seen(gate):
    account = ray.remote(max_pending_calls=1)(Account).remote()

    for _ in range(300):
        ray.get(account.pay.remote())
    account.hold.remote(gate)

    with pytest.raises(PendingCallsLimitExceeded):
        account.pay.remote()
    gate.open()


def test_a_pending_input_keeps_nothing_of_the_calls_that_were_cancelled(gate):
    account, echo = ray.remote(Account).remote(), ray.remote(lambda *values: values)
    pending = account.hold.remote(gate)
    refs = [echo.remote(pending, pending) for _ in range(100)]

    for ref in refs:
        ray.cancel(ref)
    ray.wait(refs, num_returns=len(refs))

    assert pending._entry.watchers == []
    later = echo.remote(pending, pending)
    gate.open()
    assert ray.get(later) == (None, None)
