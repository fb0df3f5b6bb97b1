"""What each unfinished call is waiting for, pieced together from one look at the cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from localray.core import resources
from localray.core.ids import TASK_ID_SIZE, creation_task_id
from localray.protocol import messages as m
from localray.util.state import live
from localray.util.state.source import Ask

_HOLDERS_NAMED = 5


class Step(NamedTuple):
    """One call's state. It can go on once `needed` of the calls in `after` have finished."""

    kind: str
    text: str
    after: Sequence[bytes] = ()
    needed: int = 0


class Waits:
    """Calls go by their task ids. An actor's creation is one, and a driver goes by its own id."""

    def __init__(self, ask: Ask) -> None:
        self._activities = {each.client: each for each in ask(m.ListActivities())}
        allocation = ask(m.DescribeAllocation())
        self._processes = {bytes.fromhex(p["worker_id"]): p for p in live.processes(ask)}
        self._groups = dict(allocation.groups)
        self._actors = {creation_task_id(actor.id): actor for actor in allocation.actors}
        self._shortages = {s.actor or (s.client, s.task_queue): s for s in allocation.shortages}
        self._calls: dict[bytes, tuple[bytes, m.OpenCall]] = {}  # With their callers.
        self._held_back: dict[bytes, bytes] = {}  # By an earlier call to the same actor.
        self._waits: dict[bytes, list[m.Wait]] = {}
        for activity in self._activities.values():
            self._add(activity)

    def _add(self, activity: m.Activity) -> None:
        first_unready: dict[tuple[bytes, str], bytes] = {}
        for call in activity.submitted:
            self._calls[call.id] = activity.client, call
            if (call.actor, call.group) in first_unready:
                self._held_back[call.id] = first_unready[call.actor, call.group]
            elif call.in_order and call.missing:
                first_unready[call.actor, call.group] = call.id
        for wait in activity.waits:
            self._waits.setdefault(wait.call or activity.client, []).append(wait)

    def __contains__(self, id: bytes) -> bool:
        return id in self._calls or id in self._actors

    def everything(self) -> Iterator[tuple[bytes, str]]:
        """The id and name of each driver that waits, actor that is not up, and call."""
        ids = [id for id, p in self._processes.items() if p["is_driver"] and id in self._waits]
        ids += [id for id, actor in self._actors.items() if actor.state != "ALIVE"]
        yield from ((id, self._name(id)) for id in ids)
        yield from ((id, call.name) for id, (_, call) in self._calls.items())

    def step(self, id: bytes) -> Step:
        if id in self._calls:
            step = self._of_call(*self._calls[id])
        elif id in self._actors:
            step = self._of_actor(self._actors[id])
        elif id in self._processes:
            step = self._of_wait("is running", self._waits.get(id, []))
        else:
            return self._of_stranger(id)
        return step._replace(text=f"{_capital(self._name(id))} {step.text}")

    def _of_call(self, caller: bytes, call: m.OpenCall) -> Step:
        if call.missing:
            return _of_arguments(call.missing)
        if call.worker:
            return self._at_worker(call)
        if not call.actor:
            return self._of_shortage(self._shortages.get((caller, call.task_queue)))
        creation = creation_task_id(call.actor)
        if (actor := self._actors.get(creation)) and actor.state != "ALIVE":
            verb = "restart" if actor.state == "RESTARTING" else "start"
            return Step("actor", f"waits for its actor to {verb}.", [creation], 1)
        if earlier := self._held_back.get(call.id):
            text = "waits for an earlier call to the same actor: a caller's calls keep their order."
            return Step("order", text, [earlier], 1)
        return Step("starting", "is on its way to its actor.")

    def _of_actor(self, actor: m.ActorFacts) -> Step:
        if actor.state == "ALIVE":
            return Step("ready", "has started.")
        if actor.missing:
            return _of_arguments(actor.missing)
        if not actor.worker:
            return self._of_shortage(self._shortages.get(actor.id))
        if actor.worker not in self._activities:
            return self._of_silence(actor.worker)
        running = f"is running its constructor in {self._place(actor.worker)}"
        return self._of_wait(running, self._waits.get(creation_task_id(actor.id), []))

    def _at_worker(self, call: m.OpenCall) -> Step:
        activity, place = self._activities.get(call.worker), self._place(call.worker)
        if activity is None:
            return self._of_silence(call.worker)
        actor = self._actors.get(creation_task_id(call.actor)) if call.actor else None
        rivals = [id for id in activity.running if id != call.id and self._group(id) == call.group]
        if actor and actor.is_async:
            for wait in activity.waits:
                if wait.holds_thread and wait.call in rivals:
                    text = f"waits, because a get() or wait() blocks the event loop of {place}."
                    return Step("busy", f"{text} Use await there.", [wait.call], 1)
        if call.id in activity.running:
            return self._of_wait(f"is running in {place}", self._waits.get(call.id, []))
        limit = actor.concurrency.get(call.group, 1) if actor else 1
        if len(rivals) < limit:
            return Step("starting", f"is on its way to or from {place}.")
        load = "another call" if limit == 1 else f"{limit} calls, its max_concurrency"
        return Step("busy", f"waits its turn: {place} is busy with {load}.", rivals, 1)

    def _of_wait(self, running: str, waits: list[m.Wait]) -> Step:
        if not waits:
            return Step("running", f"{running}.")
        wait = max(waits, key=lambda wait: wait.is_binding)
        count, after = len(wait.objects), _makers(wait.objects)
        amount = f"{wait.needed} of {count}" if wait.needed < count else count
        what = "an object" if count == 1 else f"{amount} objects"
        # One call may make several of the objects, so this errs towards hope.
        needed = max(1, len(after) - (count - wait.needed)) if wait.is_binding else 0
        return Step("waiting", f"{running}, and waits for {what}.", after, needed)

    def _of_shortage(self, shortage: m.Shortage | None) -> Step:
        if shortage and shortage.group in self._groups and not shortage.is_feasible:
            return Step("group", f"waits for its placement group. {self._groups[shortage.group]}")
        if shortage is None or (shortage.is_feasible and not shortage.holders):
            if shortage and shortage.reason:
                return Step("starting", f"waits for a worker, because {shortage.reason}")
            return Step("starting", "is about to get a worker.")
        needs = f"needs {resources.describe(shortage.resources)}"
        if not shortage.is_feasible:
            return Step("infeasible", f"{needs}, but {shortage.reason}")
        tasks = [self._task_in(holder.worker) for holder in shortage.holders if not holder.name]
        counts = Counter(map(self._describe_holder, shortage.holders))
        holders = [text if n == 1 else f"{text} ({n} times)" for text, n in counts.items()]
        if more := holders[_HOLDERS_NAMED:]:
            holders[_HOLDERS_NAMED:] = [f"{len(more)} more"]
        text = f"{needs}, but {'; '.join(holders)}."
        if not tasks:
            text += " End some of those, have them ask for less, or provide more."
        after = [task for task in tasks if task]
        # Any other holder may let go without any call's finishing.
        return Step("resources", text, after, int(len(after) == len(shortage.holders)))

    def _describe_holder(self, holder: m.Holder) -> str:
        task = self._task_in(holder.worker)
        name = holder.name or (self._name(task) if task else "a worker")
        if process := self._processes.get(holder.worker):
            name += f" in {live.whereabouts(process)}"
        return f"{name} holds {resources.describe(holder.resources)}"

    def _of_silence(self, worker: bytes) -> Step:
        text = (
            f"is with {self._place(worker)}, which does not answer. A call may be holding the "
            "GIL there: see `localray stack`."
        )
        return Step("silent", text)

    def _of_stranger(self, id: bytes) -> Step:
        texts = [f"No caller knows of an unfinished call {id.hex()}. It may have just finished."]
        if silent := [self._place(id) for id in self._processes if id not in self._activities]:
            texts.append(f"But these did not answer: {', '.join(silent)}.")
        if self._groups:
            texts += ["Or this is the ready() of a placement group.", *self._groups.values()]
        return Step("unknown", " ".join(texts))

    def _task_in(self, worker: bytes) -> bytes | None:
        activity = self._activities.get(worker)
        return activity.running[0] if activity and activity.running else None

    def _group(self, id: bytes) -> str:
        return self._calls[id][1].group if id in self._calls else ""

    def _name(self, id: bytes) -> str:
        if id in self._calls:
            call = self._calls[id][1]
            return f"the {'call' if call.actor else 'task'} {call.name} [{id.hex()[:8]}]"
        if id in self._actors:
            return f"the actor {self._actors[id].name} [{self._actors[id].id.hex()[:8]}]"
        return self._place(id) if id in self._processes else "a task"

    def _place(self, id: bytes) -> str:
        process = self._processes.get(id)
        return live.describe_process(process) if process else "a worker that has ended"


def _of_arguments(missing: list[bytes]) -> Step:
    what = "an argument" if len(missing) == 1 else f"{len(missing)} arguments"
    makers = _makers(missing)
    return Step("argument", f"waits for {what}.", makers, len(makers))


def _makers(objects: list[bytes]) -> list[bytes]:
    return list(dict.fromkeys(id[:TASK_ID_SIZE] for id in objects))


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
