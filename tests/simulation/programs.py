"""Random programs on the public API. Each value has a tag, so each answer is known."""

import asyncio
import pickle
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

import localray as ray
from localray import exceptions as ex
from localray.protocol.messages import LoseBlob
from localray.protocol.values import blob_of
from localray.store.allocator import PAGE
from localray.util import placement_group, remove_placement_group
from localray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from tests.simulation import seams
from tests.simulation.checks import CANCELLED, LOSSES, Flaky, Planned, watched

DEEPEST = 2
# What an actor or a bundle takes. Together they leave room for any task, so no wait is for ever.
SHARE = 0.25


class Claim(NamedTuple):
    """A ref, and the tag that its value must have."""

    ref: ray.ObjectRef
    tag: int


class Box(NamedTuple):
    tag: int
    bulk: object  # If there is any, the box goes to the store, and is read in place.
    claims: list
    actors: list


class Call(NamedTuple):
    """What an actor is told about each call of its method `swap`."""

    tag: int
    caller: str
    group: str
    is_in_order: bool
    argument: Box


async def _value_of(ref):
    return await ref


def _bulk(tag):
    return bytes([tag % 255 + 1]) * (PAGE if tag % 5 == 0 else seams.INLINE_LIMIT)


def _leaf(tag):
    """A box with no refs in it."""
    is_large = seams.kernel.random.random() < seams.kernel.process.world.large_share
    return Box(tag, pickle.PickleBuffer(_bulk(tag)) if is_large else None, [], [])


class Program:
    """What one driver, one run of a task or one actor holds, and what it may do next."""

    def __init__(self, depth, claims=(), actors=()):
        self.process = seams.kernel.process
        self.world = self.process.world
        self.random = seams.kernel.random
        self.checks = self.world.checks
        self.depth = depth
        self.own_upsets = 0  # Those that the drill which it is in has caused.
        self.claims, self.actors, self.groups, self.boxes = [], [], [], []
        self.checks.programs[self] = None
        self.take(claims, actors)

    def run(self, length):
        moves, weights = zip(*self.world.moves.items(), strict=True)
        for move in self.random.choices(moves, weights, k=length):
            self.attempt(move, self)

    def attempt(self, function, *args):
        try:
            function(*args)
        except ex.RayError as error:
            self.checks.on_error(error)

    def close(self):
        for box in self.boxes:
            self.verify(box, box.tag)
        self.checks.programs.pop(self, None)
        self.claims, self.actors, self.boxes = [], [], []

    def take(self, claims, actors):
        self.claims += claims
        self.actors += actors
        self.checks.check_held(self)

    def verify(self, box, tag):
        assert box.tag == tag, f"the value of {tag} is that of {box.tag}"
        assert box.bulk is None or bytes(box.bulk) == _bulk(tag), f"{tag} changed under its reader"

    def open(self, box, tag):
        self.verify(box, tag)
        self.take(box.claims, box.actors)
        if self.chance(0.5):
            self.boxes.append(box)

    def box(self, tag):
        return _leaf(tag)._replace(claims=self.some(self.claims), actors=self.some(self.actors))

    def chance(self, share):
        return self.random.random() < share

    def some(self, items):
        return [self.random.choice(items)] if items and self.chance(0.6) else []

    def flake(self, tag):
        if tag in self.checks.flaky and self.chance(0.5):
            self.checks.flaky[tag] += 1
            raise Flaky(tag)

    def keep(self, ref, tag):
        self.claims.append(Claim(ref, tag))

    def leaves(self):
        """Refs that contain and await no others. If an actor kept others, cycles could form."""
        if self.chance(0.4):
            return []
        tag = self.checks.new_tag(self.retries(3))
        if self.chance(0.3):
            return [Claim(_SHORT.options(max_retries=self.retries(3)).remote(tag), tag)]
        return [Claim(ray.put(_leaf(tag)), tag)]

    # Moves

    def put(self):
        tag = self.checks.new_tag(0)
        self.keep(ray.put(self.box(tag)), tag)

    def get(self):
        if self.claims:
            self.read(self.random.choice(self.claims))

    def read(self, claim):
        self.read_all([claim])

    def read_all(self, claims, timeout=None):
        refs = [claim.ref for claim in claims]
        try:
            boxes = (
                ray.get(refs, timeout=timeout) if refs[1:] else [ray.get(*refs, timeout=timeout)]
            )
        finally:
            for ref, tag in claims:
                self.checks.check_stored(self.process, ref._entry)
                self.checks.on_read(tag, ref._entry)
        for box, claim in zip(boxes, claims, strict=True):
            self.open(box, claim.tag)

    def get_many(self):
        if self.claims:
            claims = self.random.choices(self.claims, k=self.random.randint(1, 5))
            with suppress(ex.GetTimeoutError):
                self.read_all(claims, self.random.choice([None, None, 0, 0.002]))

    def put_many(self):
        """Only a process that has just written has a slab. It reads as it goes."""
        for _ in range(self.random.randint(4, 12)):
            tag = self.checks.new_tag(0)
            self.keep(ray.put(_leaf(tag)), tag)
            if self.chance(0.5):
                self.process.sleep(self.random.choice([0.001, 0.01]))
            if self.chance(0.3):
                self.drop()

    def share(self):
        """Tasks read blobs over and over, while this program's puts make the store spill them."""
        self.put_many()
        claims = [claim for claim in self.claims[-4:] if claim.ref._entry.value]
        for _ in range(2 if claims else 0):
            tag = self.checks.new_tag(retries := self.retries(3))
            self.keep(_REREAD.options(max_retries=retries).remote(tag, claims, _leaf(tag)), tag)
        self.put_many()

    def press_ctrl_c(self):
        """A task gets its interrupts from `cancel`."""
        for _ in range(0 if self.depth else 4):
            self.process.ctrl_c_in = self.random.randint(1, 8)
            try:
                self.random.choice([self.put, self.put_many, self.get_many, self.wait])()
            except KeyboardInterrupt:
                pass
            finally:
                self.process.ctrl_c_in = 0

    def wait(self):
        refs = list({claim.ref.binary(): claim.ref for claim in self.claims}.values())
        count, timeout = (
            self.random.choice([1, len(refs) or 1]),
            self.random.choice([0, 0.01, None]),
        )
        ray.wait(refs, num_returns=count, timeout=timeout, fetch_local=self.chance(0.7))

    def drop(self):
        for box in self.boxes:
            self.verify(box, box.tag)
        for items in (self.claims, self.actors, self.boxes):
            if items and self.chance(0.7):
                del items[self.random.randrange(len(items))]

    def nap(self):
        self.process.sleep(self.random.choice([0.001, 0.03, 0.03, 0.6]))

    def submit(self, **options):
        retries = self.retries(self.random.choice([0, 1, 3]))
        cpus, gpus = self.random.choice(self.world.shapes)
        options |= {"num_cpus": cpus, "num_gpus": gpus, "max_retries": retries, **self._place()}
        tag, inputs = self.checks.new_tag(retries), self.some(self.claims)
        options |= self._flakiness(tag)
        depth = DEEPEST if gpus else self.depth + 1  # A task that waits lends only its CPUs.
        held = (self.some(self.claims), self.some(self.actors))
        task = (_LAST_TASK if self.chance(0.1) else _TASK).options(**options)
        refs = [claim.ref for claim in inputs]
        self.keep(task.remote(tag, depth, held, [claim.tag for claim in inputs], *refs), tag)

    def submit_with_timeout(self):
        self.checks.excuse((ex.TaskTimeoutError, *LOSSES))  # If it is late, its worker is killed.
        self.submit(timeout=self.random.choice([0.002, 0.02, 0.3]))

    def burst(self):
        """Short tasks, which are sent ahead, and now and then a long one among them."""
        task, one_by_one = _SHORT.options(max_retries=self.retries(3)), self.chance(0.3)
        claims = []
        for _ in range(3 if one_by_one else 8):
            tag = self.checks.new_tag(self.retries(3))
            claims.append(Claim(task.remote(tag), tag))
            if one_by_one:
                self.read(claims[-1])
        self.claims += claims[-2:]

    def stream(self):
        task = _STREAM.options(max_retries=self.retries(3), **self._place())
        self._stream(task, self.some(self.claims), self.retries(3))

    def _stream(self, generator, claims, retries):
        tag, count = self.checks.new_tag(retries), self.random.choice([2, 6])
        items = generator.remote(tag, claims, count)
        for ref in islice(items, self.random.randint(1, count + 1)):
            self.keep(ref, tag)
        if self.world.has_concurrency and self.chance(0.2):
            self.checks.excuse(CANCELLED)
            ray.cancel(items)

    def await_some(self):
        with closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(self.awaiting())

    async def awaiting(self):
        """Await a few refs at once, some with a timeout, and now and then a generator's."""
        claims = (
            self.random.choices(self.claims, k=self.random.randint(1, 3)) if self.claims else []
        )
        if self.chance(0.3):
            tag = self.checks.new_tag(self.retries(3))
            async for ref in _STREAM.options(max_retries=self.retries(3)).remote(tag, [], 2):
                claims.append(Claim(ref, tag))
        await asyncio.gather(*map(self._await, claims))

    @watched
    async def _await(self, claim):
        try:
            box = await asyncio.wait_for(
                _value_of(claim.ref), self.random.choice([None, None, 0.001])
            )
        except ex.RayError as error:
            self.checks.on_error(error)
        except asyncio.TimeoutError:
            return
        else:
            self.verify(box, claim.tag)

    def split(self):
        """The items of this generator wait in the store until it ends."""
        tag = self.checks.new_tag(retries := self.retries(3))
        for ref in _STREAM.options(max_retries=retries, num_returns=4).remote(tag, [], 4):
            self.keep(ref, tag)

    def cancel(self):
        for claim in self.some(self.claims):
            force = self.chance(0.3)
            self.checks.excuse(LOSSES if force else CANCELLED)
            try:
                ray.cancel(claim.ref, force=force)
            except ValueError:
                assert force, "only a forced cancel, of an actor's call, is refused"

    def create_actor(self):
        restarts, share = self.random.choice([0, 1, -1]), self.reserve(1)
        options = {"num_cpus": share, "num_gpus": self.random.choice([0, share]), **self._place()}
        if self.groups:
            options |= {"num_cpus": 0, "num_gpus": 0}  # Or a bundle might have no room for tasks.
        cls, limits = self.random.choice(self.world.actor_kinds)
        cls = cls.options(max_restarts=restarts, max_task_retries=restarts, **options)
        inputs = [claim.ref for claim in self.some(self.claims)] if not self.depth else []
        self.actors.append(cls.remote(limits, self.leaves(), *inputs))

    def call(self):
        # A worker's calls keep their order across tasks, so one that waited could block its input.
        inputs = self.some(self.claims) if not self.depth else []
        self._call(self._any_actor(), self.leaves(), inputs)

    def call_many(self):
        """They have no refs to wait for, so even an async actor starts them in turn."""
        actor = self._any_actor()
        for _ in range(self.random.randint(3, 6)):
            self._call(actor, [], [])

    def call_behind_input(self):
        """The first call waits for a task, and the others could overtake it."""
        if not self.depth:
            actor, tag = self._any_actor(), self.checks.new_tag(retries := self.retries(3))
            self.keep(_SHORT.options(max_retries=retries).remote(tag), tag)
            for inputs in (self.claims[-1:], [], []):
                self._call(actor, [], inputs)

    def call_and_cancel(self):
        self.call()
        self.process.sleep(self.random.choice([0, 0.001, 0.01, 0.1]))
        self.checks.excuse(CANCELLED)
        ray.cancel(self.claims[-1].ref)

    def cancel_many(self):
        """More calls wait at an actor, and are cancelled, than any of its tables has room for."""
        actor = self._any_actor()
        self._call(actor, [], [])
        self.read(self.claims.pop())
        for _ in range(count := 3 * seams.CANCELS_KEPT):
            self._call(actor, [], [])
        claims, self.claims = self.claims[-count:], self.claims[:-count]
        self.process.sleep(self.random.choice([0.001, 0.01]))
        self.checks.excuse(CANCELLED)
        for claim in claims:
            ray.cancel(claim.ref)
        for claim in reversed(claims):
            self.attempt(self.read, claim)

    def stream_from_actor(self):
        options = {"_generator_backpressure_num_objects": self.random.choice([-1, 1])}
        self._stream(self._any_actor().items.options(**options), self.leaves(), -1)

    def _any_actor(self):
        if not self.actors:
            self.create_actor()
        return self.random.choice(self.actors)

    def _call(self, actor, leaves, inputs):
        retries = self.random.choice([None, 1, -1])  # None for those of the actor.
        tag, options = self.checks.new_tag(retries or -1), {}
        if retries:
            options = {"max_task_retries": retries, **self._flakiness(tag)}
        if group := "side" if self.world.has_concurrency and self.chance(0.3) else "":
            options["concurrency_group"] = group
        method = actor.swap.options(**options) if options else actor.swap
        argument = _leaf(tag) if self.chance(0.5) else Box(tag, None, [], [])
        call = Call(tag, self.process.name, group, not (leaves or inputs), argument)
        tags, refs = [claim.tag for claim in inputs], [claim.ref for claim in inputs]
        self.keep(method.remote(call, leaves, tags, *refs), tag)

    def kill(self):
        for actor in self.some(self.actors):
            self.checks.excuse(LOSSES)
            ray.kill(actor, no_restart=self.chance(0.5))

    def lose(self):
        """A stored result goes while its maker lives on. Its holder is not told, and uses it."""
        move = self.random.choice([self.call, self.submit])
        move()
        ref = self.claims[-1].ref
        ray.wait([ref], fetch_local=False)
        if blob := blob_of(ref._entry.value):
            self.checks.on_lost(blob)
            self.process.client.control.ask(LoseBlob(blob.id))
            del self.claims[:-1]
            move()
            move()

    def create_group(self):
        count = self.random.randint(1, min(2, len(self.world.hosts)))
        if not self.depth and self.reserve(count):
            strategy = self.random.choice(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
            self.groups.append(placement_group([{"CPU": SHARE}] * count, strategy))
            if self.chance(0.3):
                ray.wait([self.groups[-1].ready()])

    def remove_group(self):
        for group in self.some(self.groups):
            self.checks.excuse(LOSSES)
            remove_placement_group(group)

    def retries(self, usual):
        return -1 if self.world.always_retries else usual

    def _flakiness(self, tag):
        """The options of a call that raises now and then, and is retried for it."""
        if not self.chance(self.world.flaky_share):
            return {}
        self.checks.flaky[tag] = 0
        return {"retry_exceptions": [Flaky]}

    def reserve(self, count):
        if self.world.shares < count:
            return 0
        self.world.shares -= count
        return SHARE

    def _place(self):
        if self.groups and self.chance(0.6):
            strategy = PlacementGroupSchedulingStrategy(self.random.choice(self.groups))
            return {"scheduling_strategy": strategy, "num_cpus": SHARE, "num_gpus": 0}
        if self.chance(0.3):
            node = self.random.choice(self.world.nodes).id.hex()
            strategy = NodeAffinitySchedulingStrategy(node, soft=self.chance(0.8))
            return {"scheduling_strategy": strategy}
        return {"scheduling_strategy": "SPREAD"} if self.chance(0.2) else {}


MOVES = {
    Program.submit: 6,
    Program.call: 4,
    Program.get: 3,
    Program.drop: 3,
    Program.put: 2,
    Program.nap: 1,
    Program.wait: 1,
    Program.burst: 1,
    Program.submit_with_timeout: 1,
    Program.stream: 1,
    Program.cancel: 1,
    Program.cancel_many: 0.5,
    Program.create_actor: 1,
    Program.kill: 1,
    Program.lose: 1,
    Program.create_group: 1,
    Program.remove_group: 1,
    Program.stream_from_actor: 1,
    Program.await_some: 1,
}
STORE_MOVES = {
    Program.put_many: 5,
    Program.get_many: 5,
    Program.share: 4,
    Program.burst: 4,
    Program.stream: 4,
    Program.split: 2,
    Program.press_ctrl_c: 3,
    Program.wait: 2,
}
CONCURRENT_MOVES = {
    Program.call: 8,
    Program.call_many: 8,
    Program.call_behind_input: 4,
    Program.call_and_cancel: 4,
    Program.cancel_many: 1,
    Program.stream_from_actor: 4,
    Program.kill: 2,
}


@watched
def drive():
    program = Program(depth=0)
    program.run(program.random.randint(3, 9))
    while program.claims:
        program.attempt(program.read, program.claims.pop())
    groups = program.groups
    program.close()
    for group in groups:
        program.checks.excuse(LOSSES)
        program.attempt(remove_placement_group, group)


@watched
def task(tag, depth, held, tags, *inputs):
    program = Program(depth, *held)
    try:
        program.checks.on_run(tag)
        for box, expected in zip(inputs, tags, strict=True):
            program.open(box, expected)
        if program.chance(0.4):
            program.nap()
        if depth < DEEPEST and program.chance(0.4):
            program.run(3)
        program.flake(tag)
        if program.chance(0.05):
            raise Planned(program.some(program.claims))
        return program.box(tag)
    finally:
        program.close()


@watched
def short(tag):
    process = seams.kernel.process
    process.world.checks.on_run(tag)
    if seams.kernel.random.random() < 0.1:
        process.sleep(0.05)
    return _leaf(tag)


@watched
def reread(tag, claims, argument):
    program = Program(DEEPEST, claims)
    try:
        program.checks.on_run(tag)
        program.verify(argument, tag)
        del argument
        for claim in program.random.choices(claims, k=8):
            program.attempt(program.read, claim)
            program.process.sleep(program.random.random() * 0.003)
            program.drop()
        return _leaf(tag)
    finally:
        program.close()


def stream(tag, claims, count, may_sleep=True):
    for _ in range(count):
        yield _item(tag, claims, may_sleep)


@watched
def _item(tag, claims, may_sleep):
    program = Program(DEEPEST, claims)
    try:
        if may_sleep and program.chance(0.5):
            program.process.sleep(0.003)
        return program.box(tag)
    finally:
        program.close()


_TASK, _LAST_TASK = ray.remote(task), ray.remote(max_calls=1)(task)
_SHORT, _REREAD, _STREAM = map(ray.remote, (short, reread, stream))
