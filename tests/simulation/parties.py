"""The processes of a cluster. Each sets up the real parts as its entry point does."""

import itertools
from types import SimpleNamespace

from greenlet import getcurrent

from localray.client import current
from localray.client.client import Client
from localray.client.context import Context
from localray.control.control import Control
from localray.control.server import ControlServer
from localray.core.resources import to_fixed
from localray.node.heartbeats import HeartbeatSender
from localray.node.storage import Storage
from localray.protocol import addresses
from localray.protocol import messages as m
from localray.protocol.peer import ignore
from localray.protocol.specs import Access, Endpoint, JobSpec, NodeInfo
from localray.store.allocator import PAGE
from localray.transport import network
from localray.transport.connection import serve
from localray.worker.actor import ActorServer
from localray.worker.execution import Executor
from localray.worker.mailbox import Mailbox
from localray.worker.output import Label
from localray.worker.tasks import TaskServer
from tests.simulation.kernel import Killed, Listener, Process, Queue
from tests.simulation.seams import Memory, SimulatedReactor, directory_of

HEAD = "head"
RESOURCES = {"CPU": 2, "GPU": 2}  # Of each node.

_CONTROL = Endpoint(b"", HEAD, HEAD, 1, addresses.control_socket(directory_of(b"")))


class Party(Process):
    client = None

    def __init__(self, world, kind, host):
        super().__init__(world.kernel, f"{kind}{len(world.kernel.processes)}", host)
        self.world = world
        self.access = Access("address", host, host, _CONTROL, patience=world.config.cutoff)
        self.reactor = SimulatedReactor(self)

    def run(self, function, args):
        current.client = self.client
        function(*args)
        if self.reactor.calls:
            self.reactor.poll_for_finalizers()

    def unwind(self):
        current.client = self.client
        super().unwind()

    def fail(self, error):
        """For where the runtime would catch an exception."""
        self.world.checks.failures.append(error)

    def may_block_a_loop(self):
        """An actor has no calls to hold up before it has been constructed."""
        return self.client.context.actor and self.client.context.instance is None


class Head(Party, ControlServer):
    """Control."""

    def __init__(self, world):
        Party.__init__(self, world, "control", HEAD)
        self._reactor, self._access = self.reactor, self.access
        self.scratch_file = _ScratchFile(self)
        self.control = self._control = Control(
            world.config, lambda: self.kernel.time, ("address", _CONTROL), self.scratch_file
        )
        serve(self.reactor, Listener(self, _CONTROL.path), self._accept, self._on_shortage)
        self.reactor.call_soon(self._tick)

    def _on_fault(self, error, session=None):
        raise error  # The real one would report it and go on.


class _ScratchFile:
    directory = "scratch"

    def __init__(self, process):
        self.pieces = {}
        self._process = process
        self._offsets = itertools.count()

    def write(self, data):
        if not self.pieces:
            self._process.need_descriptor()
        self._process.need_disk()
        self.pieces[offset := next(self._offsets)] = data
        return offset

    def read(self, offset, size):
        return self.pieces[offset]

    def free(self, offset, size):
        del self.pieces[offset]


class Node(Party):
    """A daemon and its template."""

    def __init__(self, world, host, card):
        super().__init__(world, "node", host)
        self.card = card  # A resource that only it has, and then the node that replaces it.
        self.id = self.kernel.random.randbytes(28)
        self.workers = {}
        self.is_replaced = False
        self.storage = self._control = None
        self.reactor.call_soon(self._join)

    def exit(self):
        super().exit()
        for worker in self.workers.values():
            self.kernel.after(self.kernel.lag(), worker, worker.exit)
        self.world.replace_soon(self)

    def on_worker_exit(self, worker, clean):
        self.reactor.call_later(self.kernel.lag(), self._reap, worker.id, clean)

    def report_memory_pressure(self):
        self._control.send(m.MemoryPressure(99, 100))

    def _join(self):
        reactor, access, directory = self.reactor, self.access, directory_of(self.id)
        self._control = network.connect(access, reactor, _CONTROL, self._on_order, self._end)
        self.storage = _Storage(self, self._control)
        serve(reactor, Listener(self, addresses.node_socket(directory)), self.storage.accept_client)
        amounts, gpus = to_fixed({**RESOURCES, self.card: 1}), ["0", "1"]
        info = NodeInfo(
            self.id, self.host, 1, "", 1, directory, amounts, gpus, False, {}, self.host
        )
        self._control.send(m.JoinAsNode(info))
        HeartbeatSender(
            reactor, access, self.world.config, self.id, self._control, self._end
        ).start()

    def _end(self, because=""):
        self.kernel.after(0, self, self.exit)

    def _on_order(self, message):
        match message:
            case m.Free(id):
                self.storage.free(id)
            case m.StartWorker(spec):
                self.workers[spec.id] = Worker(self, spec)
            case m.Membership(living):
                self.storage.transfers.on_membership(living)
            case m.NodeNews():
                self._on_order(m.Membership(message.applied_to(self.storage.transfers.living)))
            case m.TakeCopy():
                self.storage.take_copy(message)
            case m.AuditNow():
                self._control.reply(message, self.storage.audit_now())
            case m.KillWorker(id) if id in self.workers:
                self.kernel.after(self.kernel.lag(), self, self.workers[id].exit)

    def _reap(self, id, clean):
        last_words = self.workers.pop(id).last_words
        self._control.send(m.WorkerExited(id, "ended", clean, last_words=last_words))


class _Storage(Storage):
    """A store of a few pages, over a disk that is either vast or full."""

    def __init__(self, node, control):
        capacity = node.kernel.random.choice(node.world.store_pages) * PAGE
        spec = SimpleNamespace(store_capacity=capacity, spill_root=b"")
        super().__init__(node.reactor, node.access, spec, directory_of(node.id), control, ignore)
        self._node = node
        self.arena = Memory(capacity)
        self.directory = directory_of(node.id)
        free = self.store._allocator.free

        def wipe(offset, size):  # So that whoever still reads it sees that.
            # Not the stamp, so that a store which fails to erase it is found out.
            self.arena.memory[offset : offset + size // 2] = bytes(size // 2)
            free(offset, size)

        self.store._allocator.free = wipe

    def room(self):
        kernel = self._node.kernel
        return 0 if kernel.time < kernel.full_disks.get(self._node.host, 0) else 2**30

    def path(self, id):
        return self.directory + b"/" + id


class Worker(Party):
    def __init__(self, node, spec):
        super().__init__(node.world, "worker", node.host)
        self.id = spec.id
        self.node = node
        self.has_retired = False
        self.last_words = ""
        self._spec = spec
        self.start(self._main, self.kernel.lag())

    def exit(self, clean=False):
        if self.alive:
            super().exit()
            self.node.on_worker_exit(self, clean)

    def give_up(self):
        self.exit()
        if getcurrent() is not self.kernel.loop:
            raise Killed

    def _main(self):
        try:
            self._serve()
        except OSError as error:
            if self.client and not isinstance(error, ConnectionError):
                raise
            self.last_words = str(error)
            self.exit()
        else:
            self.exit(clean=True)

    def _serve(self):
        spec, access = self._spec, self.access
        orders_socket = self.kernel.connect(_CONTROL.path)
        mailbox = Mailbox(spec.socket, orders_socket, self.give_up, takes_handovers=False)
        self.reactor.lock_holders.add(None)  # A real reactor starts once its handlers are in place.
        control = network.connect(access, self.reactor, _CONTROL)
        control.send(m.JoinAsWorker(spec.id, for_orders=False))
        job = _job(spec.job_host)
        context = Context(spec.id, spec.job_id, job, spec.node, access, spec.config, spec.env)
        context.is_worker, context.gpus = True, spec.gpus
        client = self.client = current.client = Client(self.reactor, control, context)
        client.control.on_lost = self.give_up
        process = SimpleNamespace(
            label=Label(),
            is_over=False,
            on_end=ignore,
            on_interrupt=lambda handler: setattr(self, "on_signal", handler),
            interrupt=lambda if_running: self.signal(),
        )
        parts = (client, mailbox, Executor(client, process))
        self.reactor.lock_holders.remove(None)
        self.reactor.wake()
        mailbox.orders.send((m.JoinAsWorker(spec.id, for_orders=True),))

        orders = []
        while not orders:
            orders = mailbox.read_orders()
        try:
            if isinstance(orders[0], m.BecomeActor):
                ActorServer(*parts, process, orders[0]).serve(orders[1:])
            else:
                TaskServer(*parts, process.label).serve(orders)
                self.has_retired = True
        except Killed:
            raise
        except SystemExit:
            pass
        client.objects.confirm()


class Driver(Party):
    def __init__(self, world, host, program):
        super().__init__(world, "driver", host)
        self.has_finished = False
        self._program = program
        self.start(self._main, 0)

    def if_unfinished(self):
        return (self.name,) if self.alive and not self.has_finished else ()

    def _main(self):
        id, job, wakeups = self.kernel.random.randbytes(28), _job(self.host), Queue(self)
        control = network.connect(self.access, self.reactor, _CONTROL)

        def on_welcome(welcome):
            node, config = welcome.node, welcome.config
            context = Context(id, welcome.job_id, job, node, self.access, config, job.env)
            self.client = Client(self.reactor, control, context)
            self.client.control.set_living(welcome.living)
            wakeups.put(None)

        self.reactor.call_soon(control.request, m.JoinAsDriver(id, job, False), on_welcome, ignore)
        wakeups.get()
        self._program()
        self.has_finished = True


def _job(host):
    return JobSpec("namespace", "{}", b"/", [], 1, "", host)
