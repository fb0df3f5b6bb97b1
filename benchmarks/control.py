"""Decisions a second of the real control, with simulated nodes: `python -m benchmarks.control`.

It counts this process's CPU time, ticks included. No message is encoded or written.
"""

import argparse
import itertools
import time
from collections import deque

from localray.control.control import Control
from localray.control.routing import Session
from localray.core.config import Config
from localray.core.resources import to_fixed
from localray.protocol import messages as m
from localray.protocol.specs import ActorSpec, Endpoint, GroupSpec, JobSpec, Needs, NodeInfo

_CPUS = 4  # Of each node.
_TICK = 0.2
_ONE_CPU = Needs(to_fixed({"CPU": 1}), "{}")
_ANSWERED = (m.StartWorker, m.KillWorker, m.Leased, m.BecomeActor)


class Peer:
    closed = is_remote = False

    def __init__(self, cluster, hello):
        self._orders = cluster.orders
        self._session = Session(cluster.control, self)
        self.say(hello)

    def say(self, message):
        self._session.handle(message)

    def send(self, message):
        if type(message) in _ANSWERED:
            self._orders.append((self, message))

    def reply(self, request, body):
        pass

    def hang_up(self):
        self.closed = True


class Cluster:
    """Its nodes and workers obey at once. Control schedules after every event, never a batch."""

    def __init__(self, nodes):
        config = Config(health_check_timeout_ms=1e9, prestart_worker_first_driver=False)
        self.control = Control(config, time.monotonic, ("", Endpoint(b"", "", "", 1, b"")))
        self.cpus = nodes * _CPUS
        self.orders, self.leases = deque(), deque()
        self.ids = (b"%016d" % number for number in itertools.count())
        for id in itertools.islice(self.ids, nodes):
            amounts = to_fixed({"CPU": _CPUS})
            Peer(self, m.JoinAsNode(NodeInfo(id, "", 1, "", 1, b"/", amounts, [], False, {})))
        job = JobSpec("", "{}", b"/", [], 1, "")
        self.driver = Peer(self, m.JoinAsDriver(next(self.ids), job, False))

    def say(self, peer, message):
        peer.say(message)
        self.control.schedule()
        while self.orders:
            peer, order = self.orders.popleft()
            match order:
                case m.Leased(id):
                    self.leases.append((peer, id))
                    continue
                case m.StartWorker(spec):
                    for for_orders in (False, True):
                        Peer(self, m.JoinAsWorker(spec.id, for_orders))
                case m.BecomeActor():
                    peer.say(m.Imported([]))
                    peer.say(m.Constructed(None))
                case m.KillWorker(id):
                    peer.say(m.WorkerExited(id, "was killed"))
            self.control.schedule()

    def want(self, count):
        self.say(self.driver, m.WantLeases(1, count, _ONE_CPU, 0, "task", True))

    def renew_a_lease(self):
        worker, lease = self.leases.popleft()
        self.say(worker, m.LeaseEnded(lease))
        self.want(1)

    def make_and_end_an_actor(self):
        id = next(self.ids)
        spec = ActorSpec(id, "A", "", b"", b"", [], b"", _ONE_CPU, 0, "", "", False, 0, False, {})
        for message in (m.CreateActor(spec), m.KillActor(id, True), m.Release(id)):
            self.say(self.driver, message)

    def make_and_remove_a_group(self):
        id, bundles = next(self.ids), [_ONE_CPU.resources] * 2
        self.say(self.driver, m.CreateGroup(GroupSpec(id, bundles, [(), ()], "PACK", "", False)))
        self.say(self.driver, m.RemoveGroup(id))

    def rate(self, decide, seconds):
        started, count = time.process_time(), 0
        while (ticked := time.process_time()) - started < seconds:
            self.control.tick()
            while time.process_time() - ticked < _TICK:
                for _ in range(10):
                    decide()
                count += 10
        return count / (ticked - started)


def measure(nodes, seconds):
    cluster = Cluster(nodes)
    cluster.want(cluster.cpus // 2)
    rates = {
        "Leases, cluster half full": cluster.rate(cluster.renew_a_lease, seconds),
        "Actors made and ended": cluster.rate(cluster.make_and_end_an_actor, seconds),
        "Groups made and removed": cluster.rate(cluster.make_and_remove_a_group, seconds),
    }
    cluster.want(cluster.cpus)
    assert len(cluster.leases) == cluster.cpus
    return rates | {"Leases, cluster full": cluster.rate(cluster.renew_a_lease, seconds)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.control", description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--seconds", type=float, default=2, help="of CPU time, for each figure")
    options = parser.parse_args()
    columns = [measure(nodes, options.seconds) for nodes in options.nodes]
    print("| A second |", " | ".join(f"{nodes:,} nodes" for nodes in options.nodes), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name in sorted(columns[0]):
        print(f"| {name} |", " | ".join(f"{column[name]:,.0f}" for column in columns), "|")


if __name__ == "__main__":
    main()
