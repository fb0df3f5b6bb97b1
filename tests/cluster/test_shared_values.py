"""Small objects that the head keeps, past what its memory may hold."""

import psutil

import localray as ray
from localray.control.shared_values import BUDGET
from tests.cluster.support import Resident, get, start
from tests.support import wait_until

SIZE = 90_000


def test_they_go_to_the_heads_disk_and_outlive_their_node(cluster):
    (node,) = start(cluster, {})

    def open_files():
        children = psutil.Process().children()
        return sum(child.num_fds() for child in children if child.status() != psutil.STATUS_ZOMBIE)

    def memory():
        return sum(child.memory_info().rss for child in psutil.Process().children())

    def make(first):
        return [ray.put(b"%09d" % number * (SIZE // 9)) for number in range(first, first + 50)]

    count, before, maker, refs = 3 * BUDGET // SIZE, memory(), Resident.remote(), []
    for first in range(0, count, 50):
        refs += get(maker.run.remote(make, first))
    assert memory() - before < 2 * BUDGET

    node.kill()
    for number in range(0, count, 100):
        assert get(refs[number]) == b"%09d" % number * (SIZE // 9)

    descriptors = open_files()
    del refs
    wait_until(lambda: open_files() < descriptors, "the head has closed its file")
