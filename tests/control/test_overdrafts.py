"""Work that may run on CPUs which actors and placement groups hold."""

from localray.protocol.specs import Placement
from tests.control.rig import Rig

OVERDRAWS = Placement(overdraws="always")


def test_no_more_tasks_overdraw_at_once_than_there_are_cpus():
    rig = Rig(CPU=2)
    rig.group({"CPU": 2})
    rig.want(CPU=1)
    queue = rig.want(CPU=1, count=3, placement=OVERDRAWS)
    assert rig.granted() == [queue] * 2

    rig.end_lease()

    assert rig.granted() == [queue] * 3


def test_a_task_waits_for_the_cpus_of_tasks_until_an_actor_takes_them():
    rig = Rig(CPU=1)
    plain = rig.want(CPU=1)
    rig.actor(CPU=1)
    rig.pass_time(1)
    queue = rig.want(CPU=1, placement=OVERDRAWS)
    assert rig.granted() == [plain]

    rig.end_lease()

    assert rig.granted() == [plain, queue]


def test_only_cpus_are_overdrawn_and_only_where_the_task_may_run():
    rig = Rig(CPU=1, GPU=1)
    rig.add_node(CPU=1)
    rig.actor(CPU=1)
    holder = rig.actor(GPU=1)
    rig.actor(CPU=1)
    queue = rig.want(CPU=1, GPU=1, placement=OVERDRAWS)
    rig.want(CPU=2, placement=OVERDRAWS)
    assert not rig.granted()

    rig.control.actors.kill(holder.spec.id, True, lambda: None)
    rig.settle()

    assert rig.granted() == [queue]
