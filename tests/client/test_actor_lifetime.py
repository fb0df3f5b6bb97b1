"""How actors end, what keeps them alive, and how names find them."""

import asyncio
import gc
import os
import signal
import sys
import time

import pytest

import localray as ray
from localray.exceptions import ActorAlreadyExistsError, ActorDiedError, RayActorError
from tests.in_workers.holders import Box
from tests.in_workers.lifetime import AsyncWitness, Witness
from tests.support import wait_for_exit, wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes").touch()
    return tmp_path / "notes"


def events_at_exit(notes, pid):
    wait_for_exit(pid)
    lines = [line.rpartition(" ") for line in notes.read_text().splitlines()]
    assert all(int(writer) == pid for _, _, writer in lines)
    return [event for event, _, _ in lines]


def let_releases_land():
    """End an actor by dropping its handle: by then, earlier drops have had their effect."""
    gc.collect()
    canary = Box.remote()
    pid = ray.get(canary.pid.remote())
    del canary
    wait_for_exit(pid)


HOOKS = ["atexit", "del", "shutdown"]
every_kind = pytest.mark.parametrize(
    ("cls", "options"),
    [(Witness, {}), (Witness, {"max_concurrency": 2}), (AsyncWitness, {})],
    ids=["plain", "threaded", "async"],
)


def test_kill_fails_running_queued_and_later_calls_and_runs_no_hook(gate, notes):
    actor = ray.remote(Witness).remote(notes)
    running, queued = actor.work.remote(gate), actor.pid.remote()
    [pid] = gate.wait_for_arrivals()

    ray.kill(actor)

    assert events_at_exit(notes, pid) == []
    for ref in (running, queued, actor.pid.remote()):
        with pytest.raises(ActorDiedError, match=r"killed by `ray\.kill`") as caught:
            ray.get(ref)
        assert caught.value.actor_id == actor._actor_id.hex()
    ray.kill(actor)  # A second time is harmless.


def test_results_outlive_the_actor_that_made_them():
    box = Box.remote(bytes(1_000_000))
    large, small = box.get.remote(), box.pid.remote()
    ray.wait([large, small], num_returns=2)

    ray.kill(box)

    wait_for_exit(ray.get(small))
    assert ray.get(large) == bytes(1_000_000)


def test_kill_ends_an_actor_that_still_waits_for_resources():
    box = Box.options(num_cpus=64).remote()
    call = box.get.remote()

    ray.kill(box)

    with pytest.raises(ActorDiedError):
        ray.get(call)


def test_kill_and_exit_actor_are_for_actors_only():
    with pytest.raises(ValueError, match="only supported for actors"):
        ray.kill(ray.put(1))
    with pytest.raises(TypeError, match="non-actor"):
        ray.actor.exit_actor()
    with pytest.raises(TypeError, match="non-actor"):
        ray.get(ray.remote(lambda: ray.actor.exit_actor()).remote())


def test_a_crash_names_the_class_and_the_process():
    box = Box.remote()
    pid = ray.get(box.pid.remote())
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)

    with pytest.raises(ActorDiedError, match="The actor died unexpectedly") as caught:
        ray.get(box.get.remote())

    assert "Box" in str(caught.value)
    assert str(pid) in str(caught.value)
    assert not caught.value.actor_init_failed


@every_kind
def test_exit_actor_runs_the_hooks_and_is_final(notes, cls, options):
    actor = ray.remote(cls).options(max_restarts=1, **options).remote(notes)
    pid = ray.get(actor.pid.remote())

    with pytest.raises(ActorDiedError):
        ray.get(actor.leave.remote())

    assert sorted(events_at_exit(notes, pid)) == HOOKS
    with pytest.raises(ActorDiedError):
        ray.get(actor.pid.remote())


@pytest.mark.parametrize("leave", [ray.actor.exit_actor, sys.exit])
@every_kind
def test_the_call_that_exits_unwinds_before_the_hooks_run(notes, cls, options, leave):
    @ray.remote
    class Tidy(cls):
        def leave_slowly(self):
            try:
                leave()
            finally:
                time.sleep(0.1)
                self.note(self.path, "unwound")

    actor = Tidy.options(**options).remote(notes)
    pid = ray.get(actor.pid.remote())

    actor.leave_slowly.remote()

    events = events_at_exit(notes, pid)
    assert events[0] == "unwound" and sorted(events[1:]) == HOOKS


@every_kind
def test_sys_exit_with_zero_is_final(notes, cls, options):
    actor = ray.remote(cls).options(max_restarts=1, max_task_retries=1, **options).remote(notes)
    pid = ray.get(actor.pid.remote())

    actor.__ray_call__.options(max_task_retries=0).remote(lambda _: sys.exit(0))

    assert sorted(events_at_exit(notes, pid)) == HOOKS
    with pytest.raises(ActorDiedError):
        ray.get(actor.pid.remote())


@pytest.mark.parametrize("code", [None, 3])
def test_any_other_sys_exit_allows_a_restart(code):
    actor = Box.options(max_restarts=1, max_task_retries=-1).remote()
    pid = ray.get(actor.pid.remote())

    actor.run.options(max_task_retries=0).remote(lambda: sys.exit(code))

    assert ray.get(actor.pid.remote()) != pid


def test_a_background_task_that_exits_unwinds_before_the_hooks_run(notes):
    @ray.remote
    class Watchful(AsyncWitness):
        async def start(self):
            self.watchdog = asyncio.create_task(self.watch())

        async def watch(self):
            try:
                ray.actor.exit_actor()
            finally:
                await asyncio.sleep(0.1)
                self.note(self.path, "unwound")

    actor = Watchful.remote(notes)
    pid = ray.get(actor.pid.remote())

    actor.start.remote()

    events = events_at_exit(notes, pid)
    assert events[0] == "unwound" and sorted(events[1:]) == HOOKS


@every_kind
def test_a_shutdown_hook_that_exits_does_not_skip_the_other_hooks(notes, cls, options):
    @ray.remote
    class Hasty(cls):
        def __ray_shutdown__(self):
            self.note(self.path, "shutdown")
            ray.actor.exit_actor()

    actor = Hasty.options(**options).remote(notes)
    pid = ray.get(actor.pid.remote())
    del actor

    assert sorted(events_at_exit(notes, pid)) == HOOKS


def test_ray_terminate_waits_its_turn(gate, notes):
    actor = ray.remote(Witness).remote(notes)
    earlier = [actor.work.remote(gate) for _ in range(2)]
    terminate, later = actor.__ray_terminate__.remote(), actor.work.remote(gate)
    [pid] = gate.wait_for_arrivals()
    gate.open()

    assert ray.get(earlier) == [None, None]
    for ref in (terminate, later):
        with pytest.raises(ActorDiedError):
            ray.get(ref)
    assert sorted(events_at_exit(notes, pid)) == [*HOOKS, "work", "work"]


@every_kind
def test_dropping_the_last_handle_finishes_the_calls_then_runs_the_hooks(gate, notes, cls, options):
    actor = ray.remote(cls).options(**options).remote(notes)
    for _ in range(3):
        actor.work.remote(gate)
    del actor
    pid = gate.wait_for_arrivals()[0]
    gate.open()

    events = events_at_exit(notes, pid)
    assert events[:4] == ["work", "work", "work", "shutdown"]
    assert sorted(events[4:]) == ["atexit", "del"]


def test_a_failing_shutdown_hook_does_not_keep_the_actor_alive(notes):
    @ray.remote
    class Clumsy(Witness):
        def __ray_shutdown__(self):
            super().__ray_shutdown__()
            raise ValueError

    actor = Clumsy.remote(notes)
    pid = ray.get(actor.pid.remote())
    del actor

    assert {"shutdown", "atexit"} <= set(events_at_exit(notes, pid))


def test_a_call_on_a_temporary_handle_gets_its_result():
    ref = Box.remote("content").get.remote()

    assert ray.get(ref) == "content"


def test_another_actor_keeps_an_actor_alive_until_it_lets_go():
    inner, outer = Box.remote("content"), Box.remote()
    pid, _ = ray.get([inner.pid.remote(), outer.set.remote(inner)])
    del inner
    let_releases_land()

    content = outer.__ray_call__.remote(lambda self: ray.get(self.content.get.remote()))
    assert ray.get(content) == "content"
    outer.set.remote(None)
    wait_for_exit(pid)


def test_a_stored_object_keeps_an_actor_alive_until_it_is_dropped():
    stored = ray.put({"box": Box.remote("content")})
    let_releases_land()

    box = ray.get(stored)["box"]
    pid, content = ray.get([box.pid.remote(), box.get.remote()])
    assert content == "content"
    del box, stored
    wait_for_exit(pid)


def test_a_killed_actor_lets_go_of_its_handles():
    inner, outer = Box.remote(), Box.remote()
    pid, _ = ray.get([inner.pid.remote(), outer.set.remote(inner)])
    del inner

    ray.kill(outer)

    wait_for_exit(pid)


def test_an_actor_made_by_a_task_outlasts_that_task():
    box = ray.get(ray.remote(lambda: Box.remote("content")).remote())
    let_releases_land()

    assert ray.get(box.get.remote()) == "content"


def test_a_failed_constructor_fails_every_call_with_its_traceback(gate):
    @ray.remote(num_cpus=2, max_restarts=3)
    class Broken:
        def __init__(self):
            gate.arrive()
            raise KeyError("missing setting")

    broken = Broken.remote()

    for _ in range(2):
        with pytest.raises(ActorDiedError, match="error raised in its creation task") as caught:
            ray.get(broken.__ray_ready__.remote())
        assert 'raise KeyError("missing setting")' in str(caught.value)
        assert caught.value.actor_init_failed
    assert ray.get(ray.remote(lambda: "CPUs are back").remote()) == "CPUs are back"
    assert len(gate.arrivals()) == 1  # An exception is no reason to restart.


def test_an_actor_dies_with_its_creator_unless_it_is_detached():
    parent = Box.remote()
    owned, detached = ray.get(
        parent.run.remote(
            lambda: (
                Box.options(max_restarts=-1).remote(),
                Box.options(lifetime="detached").remote("content"),
            )
        )
    )
    pid, _ = ray.get([owned.pid.remote(), detached.pid.remote()])

    ray.kill(parent)

    wait_for_exit(pid)
    with pytest.raises(ActorDiedError, match="owner has died"):
        ray.get(owned.get.remote())
    assert ray.get(detached.get.remote()) == "content"


def test_an_actor_dies_when_the_worker_that_made_it_crashes():
    creator, box = ray.get(ray.remote(lambda: (os.getpid(), Box.remote())).remote())
    pid = ray.get(box.pid.remote())

    os.kill(creator, signal.SIGKILL)

    wait_for_exit(pid)
    with pytest.raises(RayActorError, match="owner has died"):
        ray.get(box.get.remote())


def test_a_name_finds_the_actor_from_any_process_and_is_taken_once():
    box = Box.options(name="box").remote("first")

    with pytest.raises(ActorAlreadyExistsError, match="already taken") as caught:
        Box.options(name="box").remote("second")

    assert isinstance(caught.value, ValueError)
    look_up = ray.remote(lambda: ray.get(ray.get_actor("box").get.remote()))
    assert ray.get([look_up.remote(), box.get.remote()]) == ["first", "first"]


def test_get_actor_refuses_an_unknown_or_empty_name():
    with pytest.raises(ValueError, match="Failed to look up actor with name 'nobody'"):
        ray.get_actor("nobody")
    with pytest.raises(ValueError, match="non-empty"):
        ray.get_actor("")


@pytest.mark.init(namespace="home")
def test_names_are_looked_up_and_listed_by_namespace():
    home = Box.options(name="box").remote()
    away = Box.options(name="box", namespace="away").remote()
    unnamed = Box.remote()
    ray.get([box.get.remote() for box in (home, away, unnamed)])

    assert ray.get_actor("box") == ray.get_actor("box", namespace="home") == home
    assert ray.get_actor("box", namespace="away") == away
    with pytest.raises(ValueError, match="Failed to look up actor"):
        ray.get_actor("box", namespace="elsewhere")
    assert ray.util.list_named_actors() == ["box"]
    everywhere = ray.util.list_named_actors(all_namespaces=True)
    assert sorted(everywhere, key=lambda entry: entry["namespace"]) == [
        {"name": "box", "namespace": "away"},
        {"name": "box", "namespace": "home"},
    ]
    # An actor's own look-ups use the namespace of its job, not the one it is filed under.
    assert ray.get(away.run.remote(lambda: ray.get_actor("box"))) == home


def test_racing_callers_of_get_if_exists_share_one_actor(gate):
    @ray.remote
    def obtain(content):
        gate.pass_through()
        box = Box.options(name="box", get_if_exists=True, lifetime="detached").remote(content)
        return ray.get(box.get.remote())

    refs = [obtain.remote(content) for content in "ab"]
    gate.wait_for_arrivals(2)
    gate.open()

    assert ray.get(refs) in (["a", "a"], ["b", "b"])


def test_a_name_is_free_as_soon_as_kill_returns():
    for generation in range(3):
        box = Box.options(name="box").remote(generation)
        assert ray.get(ray.get_actor("box").get.remote()) == generation
        ray.kill(box)

    with pytest.raises(ValueError, match="Failed to look up actor"):
        ray.get_actor("box")


def test_a_named_actor_ends_with_its_last_handle_and_a_detached_one_does_not():
    named = Box.options(name="named").remote()
    Box.options(name="detached", lifetime="detached").remote("content")
    pid = ray.get(named.pid.remote())
    del named

    wait_for_exit(pid)
    wait_until(lambda: ray.util.list_named_actors() == ["detached"], "one name is left")
    assert ray.get(ray.get_actor("detached").get.remote()) == "content"


def test_a_handle_from_get_actor_does_not_keep_the_actor_alive():
    original, holder = Box.options(name="box").remote(), Box.remote()
    pid = ray.get(original.pid.remote())
    ray.get(holder.__ray_call__.remote(lambda self: self.set(ray.get_actor("box"))))
    del original

    wait_for_exit(pid)
    with pytest.raises(RayActorError, match="all references to the actor were removed"):
        ray.get(holder.__ray_call__.remote(lambda self: ray.get(self.content.get.remote())))


def test_an_actor_does_not_keep_itself_alive():
    box = Box.remote()
    ray.get(box.__ray_call__.remote(lambda self: self.set(ray.get_runtime_context().current_actor)))
    pid = ray.get(box.pid.remote())
    del box

    wait_for_exit(pid)
