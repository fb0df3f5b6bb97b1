"""What control decides when work competes for bundles, loses its inputs or runs out of memory."""

import pytest

from localray.control import pending_groups, scheduler
from localray.protocol import messages as m
from localray.protocol.specs import Placement
from localray.protocol.values import Blob, Packed
from tests.control.rig import Rig


@pytest.fixture(autouse=True, params=["awake", "asleep"])
def lanes(request, monkeypatch):
    """Decisions are the same for the lanes that sleep because many others wait."""
    for module in (scheduler, pending_groups) if request.param == "asleep" else ():
        monkeypatch.setattr(module, "MOST_AWAKE", 0)


@pytest.mark.parametrize("scarce", [{"GPU": 1}, {"licence": 1}, {"CPU": 2}], ids=str)
@pytest.mark.parametrize("kind", ["actor", "want"])
def test_plain_work_leaves_the_special_bundle_to_what_needs_it(kind, scarce):
    rig = Rig(CPU=4, GPU=1, licence=1)
    special = {"CPU": 1} | scarce
    group = rig.group(special, {"CPU": 1}, {"CPU": 1})
    for _ in range(2):
        getattr(rig, kind)(group=group, CPU=1)

    assert rig.actor(group=group, **special).worker


def test_an_actor_waits_a_moment_for_a_plain_bundle_that_a_task_holds():
    rig = Rig(CPU=2, GPU=1)
    group = rig.group({"CPU": 1, "GPU": 1}, {"CPU": 1})
    rig.want(group=group, CPU=1)
    loader = rig.actor(group=group, CPU=1)

    rig.end_lease()

    assert loader.worker and rig.actor(group=group, CPU=1, GPU=1).worker


def test_an_actor_takes_the_special_bundle_if_the_task_runs_on():
    rig = Rig(CPU=2, GPU=1)
    group = rig.group({"CPU": 1, "GPU": 1}, {"CPU": 1})
    rig.want(group=group, CPU=1)
    loader = rig.actor(group=group, CPU=1)

    rig.pass_time(1)

    assert loader.worker


def test_tasks_of_different_sizes_start_in_order_but_for_those_that_do_not_fit():
    rig = Rig(CPU=1, memory=10)
    rig.actor(memory=5)
    asked = {size: rig.want(CPU=1, memory=size) for size in (3, 50, 8, 4, 1, 2)}

    while rig.leases:
        rig.end_lease()

    assert rig.granted() == [asked[size] for size in (3, 4, 1, 2)]


def test_a_task_that_fits_nowhere_does_not_cost_a_wide_one_its_reservation():
    rig = Rig(CPU=2)
    rig.want(CPU=64)
    rig.want(CPU=1, count=100)
    wide = rig.want(CPU=2)
    rig.pass_time(0.4)

    for _ in range(4):
        rig.end_lease()

    assert wide in rig.granted()


def test_a_task_that_fits_nowhere_causes_no_recall():
    rig = Rig(CPU=1)
    rig.want(CPU=64)
    rig.want(CPU=1, count=8)

    assert not rig.leases[0][0].got(m.Recall)


def test_a_small_group_passes_large_ones_that_wait():
    rig = Rig(CPU=4)
    first, _, second = (rig.group({"CPU": 2}), rig.group({"CPU": 2}), rig.group({"CPU": 3}))
    small = rig.group({"CPU": 1})

    rig.driver.say(m.RemoveGroup(first))

    assert (rig.state_of(second), rig.state_of(small)) == ("PENDING", "CREATED")


def test_a_task_that_waits_for_a_busy_cpu_beside_a_group_gets_no_notice():
    rig = Rig(CPU=2)
    rig.group({"CPU": 0.5})
    rig.want(CPU=1, count=2)

    rig.pass_time(5)

    assert rig.driver.notices() == []


def test_a_gpu_that_is_free_only_in_pieces_is_explained_once():
    rig = Rig(CPU=1, GPU=2)
    rig.actor(GPU=0.6), rig.actor(GPU=0.6)
    rig.want(GPU=0.7), rig.want(GPU=0.8)

    rig.pass_time(5)

    (notice,) = rig.driver.notices()
    assert "its GPU is held by 2 x actor A" in notice


def test_each_life_of_a_detached_actor_takes_its_groups_and_actors_with_it():
    rig = Rig(CPU=2)
    foreman = rig.actor(fields={"detached": True, "max_restarts": 1})
    life = foreman.worker.client.peer
    group, child = rig.group({"CPU": 1}, creator=life, name="crew"), rig.actor(life, CPU=1)

    rig.driver.say(m.KillActor(foreman.spec.id, False))

    assert (rig.state_of(group), child.is_living()) == ("REMOVED", False)
    again = rig.group({"CPU": 2}, creator=foreman.worker.client.peer, name="crew")
    rig.driver.close()
    assert rig.state_of(again) == "CREATED"


def test_the_group_of_an_ordinary_actor_lasts_as_long_as_the_job():
    rig = Rig(CPU=1)
    foreman = rig.actor()
    group = rig.group({"CPU": 1}, creator=foreman.worker.client.peer)

    rig.driver.say(m.KillActor(foreman.spec.id, True))
    assert rig.state_of(group) == "CREATED"
    rig.driver.close()
    assert rig.state_of(group) == "REMOVED"


def server_with_a_stored_argument(rig, node):
    rig.driver.say(m.AddBlob(b"blob", (1,), node.id), m.Origin(b"blob", b"weights", "", True))
    rig.driver.say(m.Publish(b"weights", Packed(None, Blob(b"blob", (1,), node.id)), True))
    return rig.actor(card=1, fields={"inputs": [b"weights"], "max_restarts": 1})


def check_that_the_rebuild_goes_first(rig, server):
    rebuild = rig.want(card=1)
    assert rig.driver.got(m.Rebuild) and rig.granted() == [rebuild]
    rig.constructs = True
    rig.driver.say(m.Resolve(b"blob", b"made again"))
    rig.end_lease()
    assert server.state.name == "ALIVE"


def test_a_restarting_actor_leaves_its_resources_to_the_rebuild_of_its_argument():
    rig = Rig(CPU=1)
    doomed = rig.add_node(card=1)
    server = server_with_a_stored_argument(rig, doomed)

    doomed.close()
    rig.add_node(card=1)

    check_that_the_rebuild_goes_first(rig, server)


def test_an_actor_that_loses_its_argument_while_it_starts_gives_way_and_spends_no_restart():
    rig = Rig(card=1)
    doomed, rig.constructs = rig.add_node(CPU=1), False
    server = server_with_a_stored_argument(rig, doomed)

    doomed.close()
    server.worker.client.peer.say(m.Recover(b"blob"))

    check_that_the_rebuild_goes_first(rig, server)
    assert server.restarts == 0


def press(rig, seconds, *nodes):
    for _ in range(round(seconds / 0.2)):
        for node in nodes:
            node.say(m.MemoryPressure(99, 100))
        rig.pass_time(0.2)


@pytest.mark.parametrize("in_group", [False, True])
def test_a_retry_waits_for_a_shortage_of_memory_to_pass(in_group):
    rig = Rig(CPU=1)
    nodes = rig.node, rig.add_node(CPU=1)
    group = rig.group({"CPU": 1}) if in_group else b""
    first = rig.want(CPU=1, group=group)
    press(rig, 0.2, *nodes)

    retry = rig.want(CPU=1, group=group)
    press(rig, 10, *nodes)
    (notice,) = rig.driver.notices()
    assert "still low on memory" in notice and rig.granted() == [first]

    rig.pass_time(1)
    assert rig.granted() == [first, retry]


def test_a_shortage_of_memory_that_lasts_holds_work_back_only_once():
    rig = Rig(CPU=1)
    rig.want(CPU=1)
    press(rig, 31, rig.node)

    for attempts in (2, 3):
        rig.want(CPU=1)
        assert len(rig.granted()) == attempts
        press(rig, 0.2, rig.node)


def test_an_actor_whose_worker_control_cannot_accept_fails_with_that_cause():
    rig = Rig(CPU=1)
    rig.starts = False
    rig.control.on_cannot_accept("Too many open files")
    actor = rig.actor()

    rig.pass_time(200)

    (notice,) = rig.driver.notices()
    assert "Too many open files" in notice
    assert "Too many open files" in actor.failure.message


def test_all_queues_of_a_lane_can_be_served_at_once():
    rig = Rig(CPU=1)
    asked = [rig.want(licence=amount) for amount in (1, 2)]

    rig.add_node(licence=3)

    assert rig.granted() == asked


def test_work_that_may_spill_does_not_wait_for_a_task_that_is_blocked():
    rig = Rig(CPU=1, card=1)
    other = rig.add_node(CPU=1, card=1)
    rig.want(CPU=1, card=1)
    worker, lease = rig.leases[0]
    rig.control.clients[worker.id].peer.say(m.Blocked(lease, True))

    rig.want(CPU=1, card=1, placement=Placement(node=rig.node.id))

    assert [grant.endpoint.node for grant in rig.driver.got(m.Granted)] == [rig.node.id, other.id]


@pytest.mark.parametrize("is_idle", [True, False])
def test_work_that_fails_on_a_full_node_first_lets_idle_leases_end(is_idle):
    rig = Rig(CPU=1)
    rig.want(CPU=1)
    asked = rig.want(
        CPU=1, placement=Placement(node=rig.node.id, insistence="hard", fails_if_full=True)
    )

    if is_idle:
        rig.end_lease()
    rig.pass_time(1)

    assert (asked in rig.granted(), bool(rig.driver.got(m.Refused))) == (is_idle, not is_idle)


def test_kinds_of_task_take_turns_in_order_however_many_wait():
    names = [f"name{number}" for number in range(30)]
    rig = Rig(CPU=1, **dict.fromkeys(names, 1))
    rig.want(CPU=1)
    asked = []
    for name in names:
        rig.time += 0.001
        asked.append(rig.want(CPU=1, count=2, **{name: 1}))

    while rig.leases:
        rig.time += 0.001
        rig.end_lease()

    assert rig.granted()[1:] == asked * 2


def test_kinds_of_task_that_wait_for_the_same_reason_get_one_notice():
    names = [f"name{number}" for number in range(30)]
    rig = Rig(CPU=1, **dict.fromkeys(names, 1))
    rig.actor(CPU=1)
    for name in names:
        rig.want(CPU=1, **{name: 1})

    rig.pass_time(5)

    (notice,) = rig.driver.notices()
    assert "its CPU is held by 1 x actor A" in notice


@pytest.mark.parametrize("is_blocked", [False, True])
def test_tasks_without_a_worker_wait_for_a_busy_one_but_not_for_one_that_stays_blocked(is_blocked):
    rig = Rig(CPU=2)
    rig.want(CPU=1)
    worker, lease = rig.leases.popleft()
    rig.control.scheduler.set_blocked(rig.control.workers.leases[lease], is_blocked)
    rig.starts = False
    rig.want(CPU=1)

    def fail_every_start(seconds):
        for _ in range(seconds):
            for id in rig.control.workers.all.keys() - {worker.id}:
                rig.node.say(m.WorkerExited(id, "could not be started: no room"))
            rig.pass_time(1)
        return [refusal.failure.message for refusal in rig.driver.got(m.Refused)]

    assert not fail_every_start(55)
    assert ["no room" in notice for notice in rig.driver.notices()] == [True]
    assert ["no room" in refusal for refusal in fail_every_start(10)] == [True] * is_blocked


def test_a_nested_task_without_a_worker_fails_although_its_parent_polls():
    rig = Rig(CPU=3)
    rig.want(CPU=1)
    worker, lease = rig.leases.popleft()
    parent = rig.control.workers.all[worker.id].client.peer
    rig.starts = False
    rig.want(CPU=1)
    rig.want(parent, CPU=1)

    for second in range(65):
        assert second > 55 or not parent.got(m.Refused)
        for is_blocked in (False, True):
            rig.control.scheduler.set_blocked(rig.control.workers.leases[lease], is_blocked)
        for id in rig.control.workers.all.keys() - {worker.id}:
            rig.node.say(m.WorkerExited(id, "could not be started: no room"))
        rig.pass_time(1)

    assert parent.got(m.Refused)
    assert not rig.driver.got(m.Refused)
