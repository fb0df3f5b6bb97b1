"""Faults of the network between hosts. The drivers are on the head's."""

import time

from localray.protocol import messages as m
from tests.chaos.rig import SILENCE


def drop_link(rig):
    """For less than the health timeout, so no node may end."""
    host = rig.cluster.host_of[rig.rng.choice([rig.head, *rig.nodes])]
    rig.rng.choice([host.cut, host.silence])()
    time.sleep(rig.rng.uniform(0.05, SILENCE / 2))
    host.restore()


def cut_off_node(rig):
    """Until it is given up. It must end itself, though nobody can tell it to."""
    node = rig.take_node()
    host = rig.cluster.host_of[node]
    rig.rng.choice([host.cut, host.silence])()
    rig.ask(m.AwaitNode(bytes.fromhex(node.node_id), dead=True))
    rig.bury(node)
    host.restore()


def part_nodes(rig):
    """Two nodes still reach the head, but not each other. Sometimes that outlasts a dial."""
    one, other = (rig.cluster.host_of[node] for node in rig.rng.sample(rig.nodes, 2))
    one.shun(other)
    time.sleep(rig.rng.choice([0.5, 2, 2 * SILENCE]))
    one.shell(f"ip neigh del {other.ip} dev eth0")


WEIGHTS = {drop_link: 3, cut_off_node: 1, part_nodes: 1.5}
