"""No event costs control much more because many others wait."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localray.control.lanes import Lane
from localray.core.labels import Rule
from localray.protocol import messages as m
from localray.protocol.specs import Placement
from tests.control.rig import Rig, lines_run


def tasks_with_their_own_memory(rig, count):
    for number in range(count):
        rig.want(CPU=1, memory=1 + number / count)
    return rig.end_lease


def small_tasks_behind_large_ones(rig, count):
    rig.want(CPU=0.5, memory=60)
    rig.leases.clear()
    for number in range(count):
        rig.want(CPU=0.5, memory=50 + number / count)
    return lambda: (rig.want(CPU=0.5, memory=1), rig.end_lease())


def tasks_that_fit_nowhere(rig, count):
    for number in range(count):
        rig.want(**{f"absent{number}": 1})
        rig.want(CPU=2 + number)
    return lambda: (rig.want(CPU=1), rig.end_lease())


def tasks_in_full_groups(rig, count):
    for _ in range(count):
        group = rig.group({"slot": 1})
        rig.actor(group=group, slot=1)
        rig.want(group=group, slot=1)
    return lambda: (rig.want(CPU=1), rig.end_lease())


def groups_that_take_turns(rig, count):
    groups = iter([rig.group({"CPU": 1, "memory": 1 + n / count}) for n in range(count)])
    return lambda: rig.driver.say(m.RemoveGroup(next(groups)))


def groups_that_wait_for_tasks(rig, count):
    rig.want(CPU=1)
    rig.leases.clear()
    for number in range(count):
        rig.group({"CPU": 1, "memory": 1 + number / count})
    return lambda: (rig.want(slot=1), rig.end_lease())


def placed_groups_beside_other_jobs_and_nodes(rig, count):
    for _ in range(count):
        rig.group({"slot": 1})
    return lambda: (rig.add_driver().close(), rig.add_node(CPU=1).close())


def actors_that_wait_for_cpus(rig, count):
    actors = iter([rig.actor(CPU=1) for _ in range(count)])
    return lambda: rig.driver.say(m.KillActor(next(actors).spec.id, True))


def actors_that_wait_for_workers(rig, count):
    rig.starts = False
    for _ in range(count):
        rig.actor()
    return rig.actor


def live_actors_beside_tasks_that_compete(rig, count):
    for _ in range(count):
        rig.actor()
    rig.want(CPU=1, count=100)
    rig.want(CPU=0.5, count=100)
    return rig.end_lease


def named_node(rig, count, **resources):
    """A node with that many resources of its own. Returns a need for each."""
    needs = [{f"name{number}": 1} for number in range(count)]
    rig.add_node(**resources, **{name: 1 for need in needs for name in need})
    return needs


def tasks_with_their_own_resource_names(rig, count):
    for need in named_node(rig, count, CPU=1):
        rig.want(CPU=1, **need)
    return rig.end_lease


def small_tasks_with_their_own_names_behind_a_wide_one(rig, count):
    needs = named_node(rig, count, CPU=2)
    for number, need in enumerate(needs):
        rig.want(CPU=2 if number % 12 == 11 else 1, **need)
    return rig.end_lease


def actors_with_their_own_resource_names(rig, count):
    actors = iter([rig.actor(CPU=1, **need) for need in named_node(rig, count, CPU=1)])
    return lambda: rig.driver.say(m.KillActor(next(actors).spec.id, True))


def tasks_that_each_wait_for_another_resource(rig, count):
    for need in named_node(rig, count):
        rig.want(count=2, **need)
    return rig.end_lease


def tasks_that_wait_for_another_node(rig, count):
    for need in named_node(rig, count, CPU=1):
        rig.want(CPU=1, **need)
    rig.leases.clear()
    return lambda: (rig.want(CPU=1), rig.end_lease())


def tasks_with_their_own_labels(rig, count):
    for number in range(count):
        rig.want(CPU=1, placement=Placement(labels=(Rule("rack", (str(number),), True),)))
    return rig.end_lease


def tasks_that_wish_for_different_nodes(rig, count):
    for number in range(count):
        rig.want(CPU=1, placement=Placement(node=b"node %d" % number, insistence="soft"))
    return rig.end_lease


def tasks_for_each_bundle_of_a_group(rig, count):
    group = rig.group(*[{"slot": 1}] * count)
    for index in range(count):
        rig.want(slot=1, count=2, placement=Placement(group, index))
    return rig.end_lease


def groups_with_their_own_resource_names(rig, count):
    groups = iter([rig.group({"CPU": 1, **need}) for need in named_node(rig, count, CPU=1)])
    return lambda: rig.driver.say(m.RemoveGroup(next(groups)))


def groups_that_each_wait_for_another_resource(rig, count):
    for need in named_node(rig, count):
        rig.group(need), rig.group(need)
    return lambda: (rig.want(CPU=1), rig.end_lease())


CROWDS = [
    tasks_with_their_own_resource_names,
    small_tasks_with_their_own_names_behind_a_wide_one,
    actors_with_their_own_resource_names,
    tasks_that_each_wait_for_another_resource,
    tasks_that_wait_for_another_node,
    tasks_with_their_own_labels,
    tasks_that_wish_for_different_nodes,
    tasks_for_each_bundle_of_a_group,
    groups_with_their_own_resource_names,
    groups_that_each_wait_for_another_resource,
    tasks_with_their_own_memory,
    small_tasks_behind_large_ones,
    tasks_that_fit_nowhere,
    tasks_in_full_groups,
    groups_that_take_turns,
    groups_that_wait_for_tasks,
    placed_groups_beside_other_jobs_and_nodes,
    actors_that_wait_for_cpus,
    actors_that_wait_for_workers,
    live_actors_beside_tasks_that_compete,
]


@pytest.mark.parametrize("crowd", CROWDS)
def test_events_and_ticks_cost_about_the_same_in_ten_times_the_crowd(crowd):
    def costs(count):
        rig = Rig(CPU=1, memory=100, slot=5000)
        event = crowd(rig, count)
        rig.pass_time(1.6)
        return lines_run(lambda: [event() for _ in range(20)]), lines_run(lambda: rig.pass_time(2))

    (few_events, few_ticks), (many_events, many_ticks) = costs(200), costs(2000)

    assert many_events < 1.5 * few_events
    assert many_ticks < 1.5 * few_ticks


sizes = st.tuples(st.integers(1, 5), st.integers(1, 5))


@given(st.lists(st.one_of(sizes, st.integers(0, 40)), max_size=60), sizes, st.integers(0, 40))
def test_a_lane_finds_what_a_plain_search_would(steps, room, start):
    def fits(amounts):
        return all(amount <= most for (_, amount), most in zip(amounts, room, strict=True))

    lane, plain = Lane(), {}
    for number, step in enumerate(steps):
        if isinstance(step, tuple):
            plain[number] = tuple(zip("ab", step, strict=True))
            lane.append(number, plain[number])
        elif step in plain:
            del plain[step]
            lane.remove(step)
        after = start if start in plain else None
        later = (item for item in plain if after is None or item > after)
        assert lane.find(fits, after) == next((item for item in later if fits(plain[item])), None)
