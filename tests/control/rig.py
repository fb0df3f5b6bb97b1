"""The real control on a clock that stands still, with peers that obey at once."""

import gc
import itertools
import sys
import types
from collections import deque

from localray.control.control import Control
from localray.control.routing import Session
from localray.core.config import Config
from localray.core.resources import to_fixed
from localray.protocol import messages as m
from localray.protocol.specs import (
    ActorSpec,
    Endpoint,
    GroupSpec,
    JobSpec,
    Needs,
    NodeInfo,
    Placement,
)

_ORDERS = (m.StartWorker, m.KillWorker, m.Retire, m.BecomeActor, m.Leased)


class Peer:
    is_remote = False

    def __init__(self, rig, hello=None, id=b""):
        self.id, self.closed, self.inbox, self.answers, self.asked = id, False, [], [], []
        self._rig = rig
        self._session = Session(rig.control, self)
        if hello:
            self._session.handle(hello)

    def say(self, *messages):
        for message in messages:
            self._session.handle(message)
        self._rig.settle()

    def send(self, message):
        if type(message) in _ORDERS:
            self._rig.orders.append((self, message))
        else:
            self.inbox.append(message)

    def reply(self, request, body):
        self.answers.append(body)

    def request(self, request, on_answer, on_loss):
        self.asked.append((on_answer, on_loss))

    def close(self):
        if not self.closed:
            self.closed = True
            self._session.end()

    hang_up = close

    def got(self, kind):
        return [message for message in self.inbox if type(message) is kind]

    def notices(self):
        return [notice.text for notice in self.got(m.Notice)]


class Rig:
    def __init__(self, **resources):
        self.time = 1.0
        config = Config(health_check_timeout_ms=1e12, prestart_worker_first_driver=False)
        self.control = Control(config, lambda: self.time, ("", Endpoint(b"", "", "", 1, b"")))
        self.orders, self.leases = deque(), deque()
        self.constructs = self.starts = True  # Whether actors and workers get that far.
        self.ids = (b"%016d" % number for number in itertools.count())
        self._task_queues = itertools.count(1)
        self.node = self.add_node(**resources)
        self.driver = self.add_driver()

    def add_node(self, **resources):
        id, gpus = next(self.ids), list(map(str, range(resources.get("GPU", 0))))
        info = NodeInfo(id, "", 1, "", 1, b"/", to_fixed(resources), gpus, False, {})
        node = Peer(self, m.JoinAsNode(info), id)
        self.settle()
        return node

    def add_driver(self, env="{}"):
        id = next(self.ids)
        return Peer(self, m.JoinAsDriver(id, JobSpec("", env, b"/", [], 1, ""), False), id)

    def settle(self):
        self.control.schedule()
        while self.orders:
            self._obey(*self.orders.popleft())
            self.control.schedule()

    def _obey(self, peer, order):
        workers = self.control.workers.all
        match order:
            case m.StartWorker(spec) if self.starts:
                for for_orders in (False, True):
                    Peer(self, m.JoinAsWorker(spec.id, for_orders), spec.id)
            case m.Leased(id):
                self.leases.append((peer, id))
            case m.BecomeActor():
                peer._session.handle(m.Imported([]))
                if self.constructs:
                    peer._session.handle(m.Constructed(None))
            case m.KillWorker(id):
                peer._session.handle(m.WorkerExited(id, "was killed"))
            case m.Retire() if peer.id in workers:
                workers[peer.id].node.peer._session.handle(m.WorkerExited(peer.id, "ended", True))

    def pass_time(self, seconds):
        for _ in range(round(seconds / 0.2)):
            self.time += 0.2
            self.control.tick()
            self.settle()

    def want(self, caller=None, *, group=b"", env="{}", count=1, placement=None, **resources):
        """Ask for leases for a new task queue, and return its id."""
        needs = Needs(to_fixed(resources), env, placement or Placement(group))
        id = next(self._task_queues)
        (caller or self.driver).say(m.WantLeases(id, count, needs, 0, "task", True))
        return id

    def granted(self):
        return [grant.task_queue for grant in self.driver.got(m.Granted)]

    def end_lease(self):
        worker, lease = self.leases.popleft()
        worker.say(m.LeaseEnded(lease))

    def actor(self, creator=None, *, group=b"", env="{}", fields=(), **resources):
        id, needs = next(self.ids), Needs(to_fixed(resources), env, Placement(group))
        spec = ActorSpec(id, "A", "", b"", b"", [], b"", needs, 0, "", "", False, 0, False, {})
        for name, value in dict(fields).items():
            setattr(spec, name, value)
        (creator or self.driver).say(m.CreateActor(spec))
        return self.control.actors._actors[id]

    def group(self, *bundles, creator=None, name=""):
        id, amounts = next(self.ids), list(map(to_fixed, bundles))
        spec = GroupSpec(id, amounts, [()] * len(bundles), "PACK", name, False)
        (creator or self.driver).say(m.CreateGroup(spec))
        return id

    def state_of(self, group):
        return self.control.groups.statuses(group)[0].state

    def size(self):
        """The bytes of all that control can reach, but for code and for this rig's own peers."""
        seen, unseen, size = set(), [self.control], 0
        while unseen:
            thing = unseen.pop()
            if id(thing) in seen or isinstance(thing, type | types.ModuleType | Rig):
                continue
            seen.add(id(thing))
            # The capacity of a dict depends on when it was last rebuilt, so count its entries.
            size += 100 * (1 + len(thing)) if isinstance(thing, dict) else sys.getsizeof(thing)
            if isinstance(thing, types.FunctionType):
                unseen += thing.__closure__ or ()
            elif hasattr(thing, "__struct_fields__"):  # The collector does not look into these.
                unseen += (getattr(thing, name) for name in thing.__struct_fields__)
            elif isinstance(thing, dict):  # Nor does it visit keys that are all strings.
                unseen += (*thing, *thing.values())
            elif not isinstance(thing, Peer):
                unseen += gc.get_referents(thing)
        return size


def lines_run(action):
    """How many lines of Python the action runs, which stands for its time on any machine."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count
