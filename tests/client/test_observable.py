"""What a program can observe of cancels, retries, restarts and its workers' titles."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import localray as ray
from localray.exceptions import ActorDiedError, RayTaskError, TaskCancelledError
from tests.support import PATIENCE, wait_until

pytestmark = pytest.mark.usefixtures("runtime")
has_titles = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has process titles.")


def get(refs):
    return ray.get(refs, timeout=PATIENCE)


@ray.remote
class Link:
    def __init__(self):
        self.entered, self.released = asyncio.Event(), asyncio.Event()
        self.outcomes = asyncio.Queue()

    async def hold(self, rest=(), on_cancel=None):
        self.released.clear()
        try:
            if rest:
                await rest[0].hold.remote(rest[1:])
            else:
                self.entered.set()
                await self.released.wait()
        except (asyncio.CancelledError, TaskCancelledError):
            self.outcomes.put_nowait("cancelled")
            if on_cancel is None:
                raise
            return on_cancel()
        self.outcomes.put_nowait("finished")

    async def until_entered(self):
        await self.entered.wait()
        self.entered.clear()

    async def release(self):
        self.released.set()

    async def outcome(self):
        return await self.outcomes.get()

    async def pid(self):
        return os.getpid()


def test_a_cancelled_async_method_fails_as_cancelled_whatever_it_does_then():
    link = Link.remote()
    for on_cancel in (None, lambda: "caught", lambda: 1 / 0):
        held = link.hold.remote(on_cancel=on_cancel)
        get(link.until_entered.remote())
        ray.cancel(held)

        with pytest.raises(TaskCancelledError) as caught:
            get(held)
        assert isinstance(caught.value, RayTaskError)


def test_a_later_call_does_not_overtake_the_cancel_of_a_chain():
    links = [Link.remote() for _ in range(4)]
    for _ in range(5):
        held = links[0].hold.remote(links[1:])
        get(links[-1].until_entered.remote())

        ray.cancel(held)
        links[-1].release.remote()

        assert get([link.outcome.remote() for link in links]) == ["cancelled"] * 4
        with pytest.raises(TaskCancelledError):
            get(held)


def test_a_chain_that_returns_to_its_first_actor_is_cancelled():
    first, second = Link.remote(), Link.remote()
    held = first.hold.remote([second, first, second])
    get(second.until_entered.remote())

    ray.cancel(held)

    assert get([link.outcome.remote() for link in (first, second) * 2]) == ["cancelled"] * 4


def test_calls_go_on_when_a_cancel_finds_its_actor_frozen():
    frozen, other = Link.remote(), Link.remote()
    held, pid = frozen.hold.remote(), get(frozen.pid.remote())
    get(frozen.until_entered.remote())
    os.kill(pid, signal.SIGSTOP)
    try:
        ray.cancel(held)
        assert get(other.pid.remote()) != pid
    finally:
        os.kill(pid, signal.SIGCONT)
    with pytest.raises(TaskCancelledError):
        get(held)


@pytest.mark.parametrize(("error", "attempts"), [(KeyboardInterrupt, 1), (GeneratorExit, 2)])
def test_retry_exceptions_covers_all_but_keyboard_interrupt(gate, error, attempts):
    @ray.remote(retry_exceptions=True, max_retries=1)
    def fail():
        gate.arrive()
        raise error

    with pytest.raises(RayTaskError):
        get(fail.remote())
    assert len(gate.arrivals()) == attempts


@pytest.mark.parametrize(
    ("result", "error"), [(1, TypeError), (None, TypeError), ([1], ValueError)]
)
def test_a_result_that_does_not_match_num_returns_says_so(result, error):
    for ref in ray.remote(num_returns=2)(lambda: result).remote():
        with pytest.raises(error, match="but num_returns=2"):
            get(ref)


def test_a_kill_spends_a_restart_of_an_actor_that_has_not_started():
    waiting = Link.options(max_restarts=1, resources={"absent": 1}).remote()
    answer = waiting.pid.remote()
    ray.kill(waiting, no_restart=False)
    assert not ray.wait([answer], timeout=0.1)[0]

    ray.kill(waiting, no_restart=False)

    with pytest.raises(ActorDiedError):
        get(answer)


def title_of(pid):
    return Path(f"/proc/{pid}/cmdline").read_text().strip("\0 ")


@has_titles
def test_a_workers_title_names_its_task():
    show = ray.remote(lambda: (os.getpid(), title_of("self")))
    for name in ("first", "second", "second"):
        pid, title = get(show.options(name=name).remote())
        assert title == f"ray::{name}"
        wait_until(lambda pid=pid: title_of(pid) == "ray::IDLE", "the worker shows as idle")

    pid, title = get(show.options(name="long" * 5000).remote())
    assert title.startswith("ray::longlong") and "=" not in title
    assert psutil.Process(pid).is_running()


@has_titles
def test_an_actors_title_is_its_class():
    @ray.remote
    class Named:
        def __repr__(self):
            return "something else"

        def title(self):
            return title_of("self")

    assert get(Named.remote().title.remote()).endswith("Named")
