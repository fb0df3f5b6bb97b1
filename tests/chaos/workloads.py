"""Random programs with known answers. All may be retried without limit, so all must succeed."""

import _thread
import asyncio
import os
import pickle
import random
import sys
import time
import zlib
from queue import SimpleQueue
from typing import NamedTuple

import localray as ray
from localray.exceptions import OwnerDiedError, TaskCancelledError
from localray.util import placement_group
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

NO_DISK, NO_DESCRIPTORS = "out of disk", "out of descriptors"
SHORTAGES = {NO_DISK: "OutOfDiskError", NO_DESCRIPTORS: "open files"}  # And what an error must say.
STORAGE = "CHAOS_STORAGE"  # The variable that names a directory which every node sees.

_SIZES = (8, 8, 8, 50_000, 200_000, 900_000)  # Inline, and in a store.
_PAUSES = (0, 0, 0, 0.002, 0.02)


class WrongAnswer(Exception):
    pass


class Flaky(Exception):
    """Asks for a retry."""


def fail_now_and_then():
    if os.urandom(1)[0] % 2:
        raise Flaky


def expect(found, wanted):
    if found != wanted:
        raise WrongAnswer(f"{found!r:.300} is not {wanted!r:.300}")


def content(seed, size):
    return (random.Random(seed).randbytes(1009) * (size // 1009 + 1))[:size]


def digest(seed, *values):
    for value in values:
        seed = zlib.crc32(value, seed)
    return seed


def mixture(seed, size, *inputs):
    return content(digest(seed, *inputs), size)


def shared(value):
    """Read in place, as an array is, so that its readers pin it."""
    return pickle.PickleBuffer(value)


@ray.remote(max_retries=-1)
def mix(seed, size, pause, *inputs):
    time.sleep(pause)
    if seed % 8 == 0:
        print("mixing", seed)
    return shared(mixture(seed, size, *inputs))


@ray.remote(max_retries=-1, retry_exceptions=[Flaky])
def mix_flakily(seed, size):
    fail_now_and_then()
    return shared(mixture(seed, size))


@ray.remote(max_retries=-1)
def mix_borrowed(seed, size, pause, refs):
    time.sleep(pause)
    return shared(mixture(seed, size, *ray.get(refs)))


@ray.remote(max_retries=-1)
def tree(seed, size, depth):
    children = [tree.remote(seed + n, size, depth - 1) for n in (1, 2) if depth]
    return shared(mixture(seed, size, *ray.get(children)))


def local_tree(seed, size, depth):
    return mixture(seed, size, *(local_tree(seed + n, size, depth - 1) for n in (1, 2) if depth))


@ray.remote(max_retries=-1)
def delegate(seed, size):
    return [mix.remote(seed, size, 0.01)]


@ray.remote(max_retries=-1)
def items(seed, sizes):
    for index, size in enumerate(sizes):
        time.sleep(0.002)
        yield shared(content(seed + index, size))


@ray.remote(max_retries=-1)
def consult(actor, seed, value):
    return ray.get(actor.sign.remote(seed, shared(value)))


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
class Notary:
    def __init__(self, key):
        self._key, self._life, self._count = key, os.urandom(8), 0

    def sign(self, seed, value):
        time.sleep(0.002)
        return mixture(seed, 8, self._key, value)

    def count(self, *inputs):
        self._count += 1
        return self._life, self._count


@ray.remote(num_cpus=0.5, max_restarts=-1, max_task_retries=-1)
class AsyncNotary:
    def __init__(self, key):
        self._key = key

    @ray.method(retry_exceptions=[Flaky])
    async def sign(self, seed, value):
        await asyncio.sleep(0.01)
        fail_now_and_then()
        return mixture(seed, 8, self._key, value)


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=8)
class ThreadedNotary:
    def __init__(self, key):
        self._key = key
        sys.setswitchinterval(1e-5)

    @ray.method(retry_exceptions=[Flaky])
    def sign(self, seed, value):
        sum(range(20_000))  # So that its threads compete for the GIL.
        fail_now_and_then()
        return mixture(seed, 8, self._key, value)


def call_at(moment, actor, seed, outcomes):
    """On a thread of its own, which offers the GIL to the others at each function that it calls."""
    time.sleep(max(0, moment - time.monotonic()))
    sys.setprofile(lambda frame, event, _: event == "call" and time.sleep(1e-5))
    try:
        outcomes.put((seed, actor.sign.options().remote(seed, b"")))
    except BaseException as error:
        outcomes.put((seed, error))


class Known(NamedTuple):
    ref: ray.ObjectRef
    value: bytes
    excuses: tuple = ()  # The errors that the manual allows instead.


class Round:
    """One program. What it has submitted can still be verified if it is interrupted."""

    def __init__(self, rng):
        self.rng = rng
        self.known = []
        self.groups = []
        self.answers = self.excused = 0

    def verify(self):
        while self.known:
            ref, value, excuses = self.known[-1]
            try:
                self._check(ray.get(ref), value)
            except excuses:
                self.excused += 1
            self.known.pop()

    def graph(self, **options):
        rng, nodes = self.rng, [self._put()]
        for _ in range(rng.randint(5, 30)):
            seed, size, pause = self._seed(), rng.choice(_SIZES), rng.choice(_PAUSES)
            inputs = rng.choices(nodes, k=rng.randint(0, 3))
            refs, values = [n.ref for n in inputs], [n.value for n in inputs]
            if rng.random() < 0.2:
                ref = mix_borrowed.options(**options).remote(seed, size, pause, refs)
            else:
                ref = mix.options(**options).remote(seed, size, pause, *refs)
            nodes.append(Known(ref, mixture(seed, size, *values)))
            if rng.random() < 0.5:  # The others live on in lineage alone.
                self.known.append(nodes[-1])
        ray.wait([node.ref for node in nodes], num_returns=len(nodes), fetch_local=False)

    def spread_graph(self):
        self.graph(scheduling_strategy="SPREAD")

    def graph_in_group(self):
        strategy = self.rng.choice(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
        self.groups.append(group := placement_group([{"CPU": 1}, {"CPU": 1}], strategy))
        self.graph(scheduling_strategy=PlacementGroupSchedulingStrategy(group))

    def actor_in_group(self):
        self.groups.append(group := placement_group([{"CPU": 1}]))
        self.actor(num_cpus=1, scheduling_strategy=PlacementGroupSchedulingStrategy(group))

    def burst(self):
        first = self._seed()
        for seed in range(first, first + 8 * self.rng.randint(50, 400), 8):
            self.known.append(Known(mix.remote(seed | 1, 8, 0), mixture(seed | 1, 8)))

    def one_at_a_time(self):
        for _ in range(50):
            self._submit(8, 0)
            self.verify()

    def nested(self):
        arguments = self._seed(), self.rng.choice(_SIZES), self.rng.randint(1, 3)
        self.known.append(Known(tree.remote(*arguments), local_tree(*arguments)))

    def returned_refs(self):
        calls = [(self._seed(), self.rng.choice(_SIZES)) for _ in range(5)]
        for call, outer in [(call, delegate.remote(*call)) for call in calls]:
            self.known.append(Known(ray.get(outer)[0], mixture(*call), (OwnerDiedError,)))

    def cancellation(self):
        for _ in range(6):
            self._submit(self.rng.choice(_SIZES), 0.02, TaskCancelledError)
        time.sleep(self.rng.uniform(0, 0.03))
        for known in self.rng.sample(self.known, 3):
            ray.cancel(known.ref, force=self.rng.random() < 0.3)

    def generator(self):
        seed, sizes = self._seed(), self.rng.choices(_SIZES, k=self.rng.randint(1, 25))
        window = self.rng.choice([-1, 1, 4])
        stream = items.options(_generator_backpressure_num_objects=window).remote(seed, sizes)
        count = 0
        for count, ref in enumerate(stream, 1):
            self.known.append(Known(ref, content(seed + count - 1, sizes[count - 1])))
            if self.rng.random() < 0.3:
                self.verify()
        self.verify()  # If it has failed, this says how.
        expect(count, len(sizes))

    def actor(self, **options):
        key = self._put()
        actor = Notary.options(**options).remote(key.ref)
        counts = [actor.count.remote() for _ in range(20)]
        self._have_signed(actor, key)
        counts += [actor.count.remote() for _ in range(20)]
        self._check_order(counts)

    def actor_with_groups(self):
        """The calls of one group keep their order, though some wait for their arguments."""
        actor = Notary.options(concurrency_groups={"side": 1}).remote(b"")
        count = actor.count.options(concurrency_group="side")
        inputs = [[self._submit(8, 0.02).ref] * self.rng.randint(0, 1) for _ in range(6)]
        self._check_order([count.remote(*refs) for refs in inputs])

    def threaded_actor(self):
        key = self._put()
        actor = ThreadedNotary.remote(key.ref)
        for _ in range(5):
            self._have_signed(actor, key)

    def first_calls_from_threads(self):
        actor, outcomes, moment = Notary.remote(b""), SimpleQueue(), time.monotonic() + 0.005
        for _ in range(4):  # Ctrl-C can break the locks that `threading` starts a thread with.
            _thread.start_new_thread(call_at, (moment, actor, self._seed(), outcomes))
        for _ in range(4):
            seed, outcome = outcomes.get()
            if isinstance(outcome, BaseException):
                raise outcome
            self.known.append(Known(outcome, mixture(seed, 8)))

    def flaky_tasks(self):
        for _ in range(20):
            seed, size = self._seed(), self.rng.choice(_SIZES)
            self.known.append(Known(mix_flakily.remote(seed, size), mixture(seed, size)))

    def futures(self):
        for _ in range(20):
            known = self._submit(self.rng.choice(_SIZES), 0)
            future = known.ref.future()
            for _ in range(1000):  # So that a Ctrl-C is likely to land where its lock is taken.
                future.done()
            self._check(future.result(), known.value)

    def async_actor(self):
        key = self._put()
        self._have_signed(AsyncNotary.remote(key.ref), key)

    def _have_signed(self, actor, key):
        for _ in range(self.rng.randint(3, 12)):
            seed, paper = self._seed(), self._submit(self.rng.choice(_SIZES), 0)
            if self.rng.random() < 0.3:
                ref = consult.remote(actor, seed, paper.ref)
            else:
                ref = actor.sign.remote(seed, paper.ref)
            self.known.append(Known(ref, mixture(seed, 8, key.value, paper.value)))

    def _check_order(self, counts):
        latest = {}
        for life, count in ray.get(counts):  # In order, and once in each of its lives.
            expect(count, latest.get(life, 0) + 1)
            latest[life] = count

    def _submit(self, size, pause, *excuses):
        seed = self._seed()
        self.known.append(Known(mix.remote(seed, size, pause), mixture(seed, size), excuses))
        return self.known[-1]

    def _put(self):
        value = content(self._seed(), self.rng.choice(_SIZES))
        return Known(ray.put(shared(value)), value)

    def _seed(self):
        return self.rng.getrandbits(31)

    def _check(self, found, wanted):
        expect(bytes(found), wanted)
        self.answers += 1


PROGRAMS = (
    Round.graph,
    Round.spread_graph,
    Round.graph_in_group,
    Round.actor_in_group,
    Round.burst,
    Round.one_at_a_time,
    Round.nested,
    Round.returned_refs,
    Round.cancellation,
    Round.generator,
    Round.actor,
    Round.async_actor,
    Round.actor_with_groups,
    Round.threaded_actor,
    Round.first_calls_from_threads,
    Round.flaky_tasks,
    Round.futures,
)
