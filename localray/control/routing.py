"""Hands each message to the state machine that it concerns."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TypeVar

from localray.control import inspection, portability
from localray.control.actors import Actor
from localray.control.control import Control
from localray.control.records import ClientRecord, Node, Worker
from localray.control.surveys import Surveys
from localray.protocol import messages as m
from localray.protocol.peer import Peer, ignore
from localray.protocol.values import Failure, Value

R = TypeVar("R")

# These come in bulk, so they skip the search. `_about_objects` has them first for the same reason.
_ABOUT_MOST_OBJECTS = frozenset({m.AddBlob, m.Hold, m.Origin, m.Publish, m.Release})


_LOST_UNANNOUNCED = Failure(
    "ObjectReconstructionFailedError", "Its node died before control had heard of it."
)


class Session:
    """One connection to control. Until a Join message comes, its peer counts as a tool."""

    def __init__(self, control: Control, peer: Peer) -> None:
        self.handle: Callable[[m.Message], None] = self._from_stranger
        self._on_end: Callable[[], object] = ignore
        self._on_dismissed: Callable[[str], object] = ignore
        self._control = control
        self.peer = peer

    def end(self) -> None:
        self._control.forget_peer(self.peer)
        self._on_end()

    def stop_listening(self) -> None:
        self.handle = ignore

    def dismiss(self, because: str) -> None:
        """Control can no longer serve this peer, which must not be left waiting."""
        self._on_dismissed(because)
        self.peer.close()

    def _from_stranger(self, message: m.Message) -> None:
        control, peer = self._control, self.peer
        match message:
            case m.JoinAsWorker(id, for_orders):
                self._join_worker(control.workers.all.get(id), for_orders)
            case m.JoinAsDriver() if not control.nodes.all:
                control.on_first_node[peer] = partial(self._from_stranger, message)
            case m.JoinAsDriver() if not peer.closed:
                driver = control.add_driver(peer, message)
                self.handle = partial(self._from_client, driver)
                self._on_end = partial(control.end_job, driver)
            case m.JoinAsNode(info):
                node = Node(info, peer, next(control.nodes.numbers))
                self.handle = partial(self._from_node, node)
                self._on_end = partial(control.nodes.on_hung_up, node)
                self._on_dismissed = partial(control.nodes.end, node)
                control.add_node(node)
            case _:
                self._from_anyone(message)

    def _join_worker(self, worker: Worker | None, for_orders: bool) -> None:
        if worker is None or worker.pending_exit:
            self.peer.close()  # It, or its node, was given up for dead.
            return
        self._on_end = partial(self._control.workers.on_hung_up, worker)
        self._on_dismissed = partial(self._control.workers.kill, worker)
        if for_orders:
            worker.orders = self.peer
            self.handle = partial(self._from_worker, worker)
        else:
            worker.client = ClientRecord(worker.id, worker.job, worker.node, self.peer)
            self.handle = partial(self._from_client, worker.client)
            self._control.add_worker_client(worker.client)
        self._control.workers.on_joined(worker)

    def _from_node(self, node: Node, message: m.Message) -> None:
        control = self._control
        match message:
            case m.Output(job_id):
                if (known := control.jobs.get(job_id)) and known.masker:
                    message.lines = known.masker.data(message.lines)
                control.output.add(node.id, message)
                message.calls = []  # A driver has no use for them.
                job = control.jobs.active.get(job_id)
                if job and job.driver and job.wants_output:
                    if node.info.host != job.spec.host:
                        message.source += f", ip={node.info.ip}"
                    job.driver.send(message)
            case m.AwaitShown(job_id):
                job = control.jobs.active.get(job_id)
                self._relay(message, job.driver_id if job and job.wants_output else b"", None)
            case m.Notice(text):
                control.tell_everyone("node_error", text)
                control.events.of_node(node, "WARNING", f"reports: {text}")
            case m.WorkerStarted(id, pid) if id in control.workers.all:
                control.workers.all[id].pid = pid
            case m.StartDelayed():
                control.workers.on_start_delayed(message)
            case m.WorkerExited():
                control.workers.on_exited(message)
            case m.Locate(id, origin):
                holders = control.blobs.locate(id)
                if id not in control.blobs.all and origin in control.living and origin != node.id:
                    holders = [control.living[origin]]
                node.peer.reply(message, [holder.info for holder in holders])
            case m.Audit(announcer):
                control.blobs.audit(node, message, control.clients.get(announcer))
            case m.AddCopy(id):
                control.blobs.add_copy(id, node)
            case m.NoCopy(id):
                control.blobs.drop_copy(id, node)
            case m.Heartbeat():
                self._from_anyone(message)
            case m.MemoryPressure():
                control.memory.on_pressure(node, message)
            case m.Leaving():
                control.nodes.end(node, "it was asked to stop")

    def _from_worker(self, worker: Worker, message: m.Message) -> None:
        actor = worker.lease.demand if worker.lease else None
        match message:
            case m.LeaseEnded():
                self._control.workers.end_lease(worker, message)
            case m.Imported(modules):
                self._control.workers.on_imported(worker, modules)
            case m.Constructed(failure) if isinstance(actor, Actor):
                self._control.actors.on_constructed(actor, failure)
            case m.ActorExiting() if isinstance(actor, Actor):
                self._control.actors.on_exiting(actor)
            case m.Moved() if isinstance(actor, Actor):
                self._control.actors.on_moved(actor)

    def _from_client(self, client: ClientRecord, message: m.Message) -> None:
        if type(message) in _ABOUT_MOST_OBJECTS:
            self._about_objects(client, message)
        elif not (
            self._about_tasks(client, message)
            or self._about_objects(client, message)
            or self._about_actors_and_groups(client, message)
        ):
            self._from_anyone(message)

    def _about_tasks(self, client: ClientRecord, message: m.Message) -> bool:
        control, reply = self._control, self.peer.reply
        match message:
            case m.WantLeases():
                control.task_queues.want(client, message)
            case m.Withdraw(task_queue):
                control.task_queues.withdraw(client, task_queue)
            case m.Blocked(lease_id, blocked):
                lease = control.workers.all[client.id].lease
                if lease and lease.id == lease_id:
                    control.scheduler.set_blocked(lease, blocked)
            case m.TaskHistory():
                control.output.on_failed(message.failed)
                control.tally.add(message.counts)
                message.failed = message.counts = ()
                control.history.add(client.job.id, message)
            case m.ShowStatus():
                if masker := client.job.masker:
                    message.rows = masker.json(message.rows)
                    message.trouble = masker.data(message.trouble)
                control.statuses.update(client.id, client.job.id, message)
            case m.DepositMetrics() if not client.gone:
                control.deposits.living[client.id] = message
            case m.JobsUnfinished(count):
                client.job.unfinished_jobs = count
            case m.AskVerdict(id):
                if worker := control.workers.all.get(id):
                    control.workers.suspect(worker)
                control.workers.when_dead(id, client, partial(reply, message))
            case m.Cancel(id):
                if submitter := control.references.submitter(id):
                    submitter.send(message)
            case m.Interrupt():
                self._relay(message, message.worker, if_gone=False)
            case m.ForgetCancels(id):
                if actor := control.clients.get(id):
                    actor.send(message)
            case m.Reclaim():
                self._relay(message, message.worker, if_gone=b"")
            case m.AskRoom():
                self._relay(message, message.caller, if_gone=0)
            case m.Prompt():
                self._relay(message, client.job.driver_id, if_gone=None)
            case m.Covered():
                self._relay(message, client.job.driver_id, if_gone=None)
            case m.AwaitExit(id):
                control.workers.when_dead(id, client, lambda _: reply(message, None))
            case m.KillLease(lease_id, because):
                if (lease := control.task_queues.find_lease(client, lease_id)) and lease.worker:
                    control.workers.kill(lease.worker, because)
            case m.RenewWorkers():
                control.workers.renew(client.job)
                reply(message, None)
            case _:
                return False
        return True

    def _about_objects(self, client: ClientRecord, message: m.Message) -> bool:
        control, reply = self._control, self.peer.reply
        references, blobs = control.references, control.blobs
        match message:
            case m.Release(id):
                references.release(client, id)
            case m.Origin():
                blobs.set_origin(client, message)
            case m.AddBlob(id, sizes, node):
                blobs.add(client, id, sizes, control.nodes.find(node))
            case m.Sync():
                reply(message, None)
            case m.Hold(id, for_job):
                references.hold(client.job if for_job and client.job.driver else client, (id,))
            case m.Publish(id, value, is_creator):
                references.publish(client, id, value, is_creator)
            case m.Resolve(id, value):
                (blobs.replace if id in blobs.all else references.resolve)(id, value)
            case m.Unportable():
                portability.relay(client, message)
            case m.Fetch(ids):
                portability.check_reads(client, map(references.creator, ids))
                for id in ids:
                    references.watch(id, partial(_send_value, client, id), client)
                reply(message, None)
            case m.Escrow() if control.workers.all[client.id].kill_reason:
                # This worker is being killed, and its caller may have settled already, so the
                # escrow would never end. With no answer, the worker dies without replying.
                pass
            case m.Abandon(call, sender, attempt):
                references.abandon(call, sender, attempt)
            case m.Escrow(caller_id, call, ids, attempt):
                caller = control.clients.get(caller_id)
                if caller and not references.is_abandoned(call, client.id, attempt):
                    references.escrow(caller, call + client.id, ids)
                reply(message, None)
            case m.Settle(call, sender):
                references.settle(client, call + sender)
            case m.SettleItems(call, sender):
                references.settle_items(client, call, sender)
            case m.Recover(id, node) if id not in blobs.all and node and node not in control.living:
                reply(message, m.Whereabouts([], _LOST_UNANNOUNCED))
            case m.Recover(id):
                self._recover(client, id, partial(reply, message))
            case m.FindRebuilds(id):
                self._relay(message, blobs.rebuilder(id), if_gone=[])
            case m.Weigh(id):
                reply(message, blobs.weigh(id))
            case m.FindCopies(ids):
                reply(message, [[node.id for node in blobs.locate(id)] for id in ids])
            case m.HoldPackage(uri):
                reply(message, control.packages.hold(client.job, uri))
            case m.ReleasePackage(uri):
                control.packages.release(client.job, uri)
                reply(message, None)
            case m.WritePackage():
                control.packages.write(message)
                reply(message, None)
            case m.LoseBlob(id):
                blobs.lose(id)
                reply(message, None)
            case _:
                return False
        return True

    def _recover(
        self, client: ClientRecord, blob: bytes, answer: Callable[[m.Whereabouts], object]
    ) -> None:
        worker, is_answered = self._control.workers.all.get(client.id), False
        actor = worker.lease.demand if worker and worker.lease else None

        def on_found(whereabouts: m.Whereabouts) -> None:
            nonlocal is_answered
            is_answered = True
            # An actor that is set back will run its constructor in another worker.
            if not (isinstance(actor, Actor) and worker and worker.kill_reason):
                answer(whereabouts)

        self._control.blobs.recover(blob, on_found, client)
        if isinstance(actor, Actor) and not is_answered:
            self._control.actors.on_blob_awaited(actor, blob)

    def _about_actors_and_groups(self, client: ClientRecord, message: m.Message) -> bool:
        actors, groups, reply = self._control.actors, self._control.groups, self.peer.reply
        match message:
            case m.CreateActor(spec):
                reply(message, actors.create(client, spec))
            case m.WatchActor(id, wanted):
                actors.watch(client, id, wanted)
            case m.FindActor(name, namespace):
                reply(message, actors.find(namespace, name))
            case m.ListActorNames():
                reply(message, actors.names())
            case m.KillActor(id, no_restart):
                actors.kill(id, no_restart, partial(reply, message, None))
            case m.CreateGroup(spec, when_ready):
                worker = self._control.workers.all.get(client.id)
                is_new = groups.create(spec, client.job, worker)
                if when_ready:
                    groups.when_ready(spec.id, client, partial(reply, message))
                else:
                    reply(message, is_new)
            case m.AwaitGroup(id):
                groups.when_ready(id, client, partial(reply, message))
            case m.RemoveGroup(id):
                groups.remove(id)
                reply(message, None)
            case m.FindGroup(name):
                reply(message, groups.find(client.job, name))
            case _:
                return False
        return True

    def _from_anyone(self, message: m.Message) -> None:
        control, reply, store = self._control, self.peer.reply, self._control.key_values
        match message:
            case m.KeyValueGet(namespace, key):
                reply(message, store.get(namespace, key))
            case m.KeyValuePut(namespace, key, value, overwrite):
                reply(message, store.put(namespace, key, value, overwrite))
            case m.KeyValueDelete(namespace, key, as_prefix):
                reply(message, store.delete(namespace, key, as_prefix))
            case m.KeyValueList(namespace, prefix):
                reply(message, store.keys(namespace, prefix))
            case m.Heartbeat(id):
                reply(message, control.nodes.on_heartbeat(id))
            case m.Introduce():
                reply(message, control.facts)
            case m.ReadPackage(uri, index):
                reply(message, control.packages.read(uri, index))
            case m.ListNodes():
                nodes = enumerate(control.nodes.all.values())
                reply(message, [_status(control, node, is_head=not index) for index, node in nodes])
            case m.AwaitNode(id, dead):
                control.nodes.when(id, dead, self.peer, partial(reply, message))
            case m.StopNodes(ids, reason):
                for node in filter(None, map(control.nodes.all.get, ids)):
                    control.nodes.end(node, reason)
                reply(message, None)
            case m.DrainNodes():
                reply(message, control.drains.request(message))
            case m.ListGroups(only):
                reply(message, control.groups.statuses(only))
            case m.Inspect(kind):
                reply(message, inspection.rows(control, kind))
            case m.RecordEvent(subject, severity, text, facts):
                control.events.add(subject, severity, text, facts)
            case m.ListEvents():
                reply(message, control.events.listing())
            case m.JobCall():
                control.call_job_server(message, partial(reply, message))
            case m.StopDriver(id):
                reply(message, control.stop_driver(id))
            case m.SubscribeToErrors():
                control.errors.subscribers[self.peer] = None
                reply(message, None)
            case m.SetDelay(kind, seconds):
                control.delays[kind] = seconds
                reply(message, None)
            case _:
                Surveys(control).handle(self.peer, message)

    def _relay(self, request: m.Request[R], to: bytes, if_gone: R) -> None:
        answer = partial(self.peer.reply, request)
        if client := self._control.clients.get(to):
            client.peer.request(copy(request), answer, partial(answer, if_gone))
        else:
            answer(if_gone)


def _send_value(client: ClientRecord, id: bytes, value: Value) -> None:
    client.send(m.Resolve(id, value))


def _status(control: Control, node: Node, *, is_head: bool) -> m.NodeStatus:
    available = tuple(node.resource_pool.ledger.available.items())
    return m.NodeStatus(node.info, available, is_head, control.drains.status(node))
