"""Threaded and async actors, concurrency groups, and cancelling calls."""

import asyncio
import threading

import pytest

import localray as ray
from localray.exceptions import TaskCancelledError
from tests.in_workers.concurrency import Async, Sync

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def after(gate, value):
    gate.pass_through()
    return value


both_kinds = pytest.mark.parametrize("cls", [Sync, Async], ids=["sync", "async"])


def is_pending(ref):
    return not ray.wait([ref], timeout=0.05)[0]


def test_a_plain_actor_runs_one_call_at_a_time_on_the_main_thread(gate):
    actor = Sync.remote()
    held, queued = actor.hold.remote(gate), actor.echo.remote("queued")
    gate.wait_for_arrivals()

    assert is_pending(queued)
    gate.open()
    main_thread = actor.__ray_call__.remote(lambda self: threading.main_thread().ident)
    assert ray.get(held) == ray.get(main_thread)


@pytest.mark.parametrize(("cls", "threads"), [(Sync, 3), (Async, 1)], ids=["sync", "async"])
def test_max_concurrency_calls_run_at_once_and_no_more(gate, cls, threads):
    actor = cls.options(max_concurrency=3).remote()
    held = [actor.hold.remote(gate) for _ in range(3)]
    gate.wait_for_arrivals(3)
    queued = actor.echo.remote("queued")

    assert is_pending(queued)
    gate.open()
    assert ray.get(queued) == "queued"
    assert len(set(ray.get(held))) == threads


def test_threads_of_an_actor_submit_tasks_and_keep_their_own_context():
    @ray.remote(max_concurrency=4)
    class Parent:
        def __init__(self):
            self.everyone = threading.Barrier(4)

        def run(self, n):
            self.everyone.wait()
            square = ray.get(ray.remote(lambda: n * n).remote())
            self.everyone.wait()
            return square, ray.get_runtime_context().get_task_id()

    parent = Parent.remote()
    refs = [parent.run.remote(n) for n in range(4)]

    assert ray.get(refs) == [(n * n, ref.task_id().hex()) for n, ref in enumerate(refs)]


def test_an_async_actor_runs_many_calls_at_once_by_default(gate):
    actor = Async.remote()
    waiting = [actor.wait.remote(gate) for _ in range(200)]
    gate.wait_for_arrivals(200)
    actor.release.remote()

    assert len(set(ray.get(waiting))) == 1


def test_coroutines_keep_their_own_task_id():
    @ray.remote
    class Parent:
        async def run(self, other):
            await other.echo.remote(None)
            return ray.get_runtime_context().get_task_id()

    parent, other = Parent.remote(), Sync.remote()
    refs = [parent.run.remote(other) for _ in range(5)]

    assert ray.get(refs) == [ref.task_id().hex() for ref in refs]


def test_the_constructor_and_plain_methods_of_an_async_actor_run_on_its_loop():
    @ray.remote
    class Mailbox:
        def __init__(self):
            self.loop = asyncio.get_running_loop()
            self.inbox, self.outbox = asyncio.Queue(), asyncio.Queue()
            self.courier = asyncio.create_task(self.deliver())

        async def deliver(self):
            self.outbox.put_nowait((await self.inbox.get()).upper())

        def post(self, letter):
            self.inbox.put_nowait(letter)
            return asyncio.get_running_loop() is self.loop

        async def collect(self):
            return await self.outbox.get()

    mailbox = Mailbox.remote()

    assert ray.get([mailbox.collect.remote(), mailbox.post.remote("hi")]) == ["HI", True]


def test_awaiting_a_ref_leaves_the_loop_free(gate):
    actor = Async.remote()
    fetched = actor.fetch.remote([ray.put("stored"), after.remote(gate, "late")])
    gate.wait_for_arrivals()

    assert ray.get(actor.echo.remote("meanwhile")) == "meanwhile"
    gate.open()
    assert ray.get(fetched) == ["stored", "late"]


def test_awaiting_a_failed_ref_raises_its_error():
    actor = Async.remote()

    with pytest.raises(ZeroDivisionError):
        ray.get(actor.fetch.remote([ray.remote(lambda: 1 / 0).remote()]))
    assert ray.get(actor.echo.remote("alive")) == "alive"


def test_a_driver_can_await_a_call_again_after_a_timeout(gate):
    actor = Async.remote()
    ref = actor.echo.remote(after.remote(gate, "late"))

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(ref, 0.02)
        gate.open()
        return await ref

    assert asyncio.run(main()) == "late"


def test_an_async_actor_can_await_a_call_to_itself():
    @ray.remote
    class Factorial:
        async def of(self, n):
            myself = ray.get_runtime_context().current_actor
            return n * await myself.of.remote(n - 1) if n else 1

    factorial = Factorial.remote()

    assert ray.get(factorial.of.remote(5)) == 120


@both_kinds
def test_a_huge_max_concurrency_starts_few_threads(cls):
    def count_threads(self):
        import psutil

        return psutil.Process().num_threads()

    actor = cls.options(max_concurrency=15_000).remote()

    assert [ray.get(actor.echo.remote(n)) for n in range(200)] == list(range(200))
    assert ray.get(actor.__ray_call__.remote(count_threads)) < 150


def test_each_group_of_a_threaded_actor_has_its_own_limit(gate):
    @ray.remote(concurrency_groups={"io": 2, "control": 1})
    class Server:
        @ray.method(concurrency_group="io")
        def fetch(self):
            gate.pass_through()

        @ray.method(concurrency_group="control")
        def status(self):
            return "busy"

        def default(self):
            return "free"

    server = Server.remote()
    fetches = [server.fetch.remote() for _ in range(3)]
    gate.wait_for_arrivals(2)

    assert ray.get([server.status.remote(), server.default.remote()]) == ["busy", "free"]
    assert len(gate.arrivals()) == 2
    gate.open()
    assert ray.get(fetches) == [None] * 3


def test_each_group_of_an_async_actor_has_its_own_loop_and_limit(gate):
    @ray.remote(concurrency_groups={"io": 2, "compute": 1})
    class Server:
        @ray.method(concurrency_group="io")
        async def fetch(self):
            await asyncio.to_thread(gate.pass_through)

        @ray.method(concurrency_group="compute")
        async def block_the_loop(self):
            gate.pass_through()

        async def default(self):
            return "free"

    server = Server.remote()
    calls = [server.block_the_loop.remote(), *(server.fetch.remote() for _ in range(3))]
    gate.wait_for_arrivals(3)

    assert ray.get(server.default.remote()) == "free"
    assert len(gate.arrivals()) == 3
    gate.open()
    assert ray.get(calls) == [None] * 4


def test_one_call_can_choose_its_group(gate):
    @ray.remote(concurrency_groups={"spare": 1})
    class Server:
        def run(self, function):
            return function()

    server = Server.remote()
    held = server.run.remote(gate.pass_through)
    gate.wait_for_arrivals()
    server.run.options(concurrency_group="spare").remote(gate.open)

    assert ray.get(held) is None


@pytest.mark.parametrize(
    ("cls", "options"),
    [(Async, {}), (Sync, {"max_concurrency": 2}), (Sync, {"allow_out_of_order_execution": True})],
    ids=["async", "threaded", "by-request"],
)
def test_a_call_can_overtake_one_that_waits_for_its_argument(gate, cls, options):
    actor = cls.options(**options).remote()
    slow = actor.echo.remote(after.remote(gate, "slow"))

    assert ray.get(actor.echo.remote("quick")) == "quick"
    gate.open()
    assert ray.get(slow) == "slow"


@ray.remote(concurrency_groups={"wide": 2, "io": 1})
class EchoInGroups:
    def echo(self, value):
        return value


def test_a_call_can_overtake_in_a_group_with_several_threads(gate):
    echo = EchoInGroups.remote().echo.options(concurrency_group="wide")
    slow = echo.remote(after.remote(gate, "slow"))

    assert ray.get(echo.remote("quick")) == "quick"
    gate.open()
    assert ray.get(slow) == "slow"


def test_each_group_keeps_its_order_and_holds_up_no_other(gate):
    actor = EchoInGroups.remote()
    echo_in_io = actor.echo.options(concurrency_group="io")
    slow, behind = echo_in_io.remote(after.remote(gate, "slow")), echo_in_io.remote("behind")

    assert ray.get(actor.echo.remote("quick")) == "quick"
    assert is_pending(behind)
    gate.open()
    assert ray.get([slow, behind]) == ["slow", "behind"]


@both_kinds
def test_a_concurrent_actor_cannot_promise_order(cls):
    with pytest.raises(ValueError, match="allow_out_of_order_execution"):
        cls.options(max_concurrency=2, allow_out_of_order_execution=False).remote()


@both_kinds
def test_a_cancelled_queued_call_never_runs(new_gate, cls):
    busy, never = new_gate(), new_gate()
    never.open()
    actor = cls.options(max_concurrency=1).remote()
    actor.hold.remote(busy)
    busy.wait_for_arrivals()
    cancelled, later = actor.hold.remote(never), actor.echo.remote("later")

    ray.cancel(cancelled)

    with pytest.raises(TaskCancelledError):
        ray.get(cancelled, timeout=10)
    busy.open()
    assert ray.get(later) == "later"
    assert never.arrivals() == []


def test_cancelling_a_call_that_waits_for_its_argument_frees_later_calls(gate):
    actor = Sync.remote()
    cancelled = actor.echo.remote(after.remote(gate, "never"))
    later = actor.echo.remote("later")

    ray.cancel(cancelled)

    assert ray.get(later) == "later"
    with pytest.raises(TaskCancelledError):
        ray.get(cancelled)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_running_sync_call_is_told_of_its_cancellation_and_not_interrupted(gate, threads):
    actor = Sync.options(max_concurrency=threads).remote()
    running = actor.run_until_cancelled.remote(gate)
    gate.wait_for_arrivals()

    ray.cancel(running)

    with pytest.raises(TaskCancelledError):
        ray.get(running)
    gate.wait_for_arrivals(2)
    next_call = actor.__ray_call__.remote(lambda self: ray.get_runtime_context().is_canceled())
    assert ray.get(next_call) is False


def test_cancelling_a_running_coroutine_raises_inside_that_one_only(gate):
    actor = Async.remote()
    cancelled, spared = actor.wait.remote(gate), actor.wait.remote(gate)
    gate.wait_for_arrivals(2)

    ray.cancel(cancelled)

    with pytest.raises(TaskCancelledError):
        ray.get(cancelled)
    gate.wait_for_arrivals(3)
    actor.release.remote()
    assert isinstance(ray.get(spared), int)


def test_cancelling_a_call_cancels_the_tasks_it_submitted(gate):
    @ray.remote
    def child():
        try:
            gate.pass_through()
        except KeyboardInterrupt:
            gate.arrive()
            raise

    @ray.remote
    class Parent:
        def run(self):
            ray.get(child.remote())

    parent = Parent.remote()
    running = parent.run.remote()
    gate.wait_for_arrivals()

    ray.cancel(running)

    with pytest.raises(TaskCancelledError):
        ray.get(running)
    gate.wait_for_arrivals(2)


def test_cancelling_a_finished_call_changes_nothing():
    actor = Sync.remote()
    finished = actor.echo.remote("done")
    ray.wait([finished])

    ray.cancel(finished)

    assert ray.get([actor.echo.remote("alive"), finished]) == ["alive", "done"]


def test_an_actor_call_cannot_be_cancelled_by_force(gate):
    actor = Sync.remote()
    running = actor.hold.remote(gate)

    with pytest.raises(ValueError, match="force=True"):
        ray.cancel(running, force=True)

    gate.open()
    assert isinstance(ray.get(running), int)
