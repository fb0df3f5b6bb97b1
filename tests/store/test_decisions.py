"""The store's decisions, with a pretend arena and disk, under any order of events."""

import itertools
from functools import partial

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from localray.protocol.values import Failure
from localray.store.allocator import PAGE
from localray.store.store import Reader, Store

CAPACITY = 6  # Pages.

choices = st.integers(0, 20)


def pick(items, choice):
    return list(items)[choice % len(items)]


class FakeDisk:
    """Each page of the arena holds the id of the blob last written there."""

    def __init__(self):
        self.arena = [None] * CAPACITY
        self.files = set()
        self.spills = []
        self.is_full = False

    def read(self, offset, size):
        return self.arena[offset // PAGE : (offset + size) // PAGE]

    def path(self, id):
        return id

    def room(self):
        return 0 if self.is_full else 2**30

    def describe(self):
        return "the disk is pretend"

    def delete(self, id):
        self.files.remove(id)

    def spill(self, id, offset, size, done):
        self.spills.append((id, offset, size, done))

    def finish_spill(self):
        id, offset, size, done = self.spills.pop(0)
        assert set(self.read(offset, size)) == {id}, "overwritten while it was being spilled"
        if not self.is_full:
            self.files.add(id)
        done(not self.is_full)


class Blobs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.disk = FakeDisk()
        self.store = Store(CAPACITY * PAGE, self.disk)
        self.readers = [Reader(), Reader()]
        self.ids = (b"%d" % number for number in itertools.count())
        self.sizes = {}
        self.asked = {}  # To the writer, until it is answered.
        self.unsealed = {}
        self.live = []
        self.pins = []

    def on_answer(self, id, place):
        writer = self.asked.pop(id)
        if isinstance(place, Failure):
            assert self.disk.is_full and place.kind == "OutOfDiskError"
            return
        if place.path:
            self.disk.files.add(id)
        else:
            for offset in range(place.offset, place.offset + self.sizes[id], PAGE):
                self.disk.arena[offset // PAGE] = id
        self.unsealed[id] = (writer, id, place)

    def check_place(self, id, place):
        if place.path:
            assert place.path in self.disk.files
        else:
            assert set(self.disk.read(place.offset, self.sizes[id])) == {id}

    @rule(choice=choices, pages=st.integers(1, CAPACITY + 1))
    def allocate(self, choice, pages):
        id, writer = next(self.ids), pick(self.readers, choice)
        self.sizes[id], self.asked[id] = pages * PAGE, writer
        self.store.allocate(writer, id, pages * PAGE, partial(self.on_answer, id))

    @precondition(lambda self: self.unsealed)
    @rule(choice=choices, sealed=st.sampled_from([True, True, True, False]))
    def end_write(self, choice, sealed):
        writer, id, _ = self.unsealed.pop(pick(self.unsealed, choice))
        if sealed:
            self.store.seal(id)
            self.live.append(id)
        self.store.unpin(writer, id)

    @precondition(lambda self: self.live)
    @rule(who=choices, what=choices)
    def pin(self, who, what):
        reader, id = pick(self.readers, who), pick(self.live, what)
        self.pins.append((reader, id, self.store.pin(reader, id)))

    @precondition(lambda self: self.pins)
    @rule(choice=choices)
    def unpin(self, choice):
        self.store.unpin(*self.pins.pop(choice % len(self.pins))[:2])

    @precondition(lambda self: self.live)
    @rule(choice=choices)
    def free(self, choice):
        id = self.live.pop(choice % len(self.live))
        self.store.free(id)
        assert self.store.pin(self.readers[0], id) is None

    @precondition(lambda self: self.disk.spills)
    @rule()
    def finish_spill(self):
        self.disk.finish_spill()

    @rule(is_full=st.booleans())
    def change_disk(self, is_full):
        self.disk.is_full = is_full

    @rule(index=st.integers(0, 1))
    def crash(self, index):
        reader, self.readers[index] = self.readers[index], Reader()
        self.pins = [pin for pin in self.pins if pin[0] is not reader]
        self.unsealed = {id: pin for id, pin in self.unsealed.items() if pin[0] is not reader}
        self.asked = {id: writer for id, writer in self.asked.items() if writer is not reader}
        self.store.disconnect(reader)

    @invariant()
    def pinned_bytes_stay_where_they_are(self):
        for _, id, place in (*self.pins, *self.unsealed.values()):
            self.check_place(id, place)

    @invariant()
    def a_writer_waits_only_for_a_spill(self):
        assert self.disk.spills or not self.asked

    def teardown(self):
        """Nothing was lost, and once all is freed the whole arena is there again."""
        while self.disk.spills:
            self.disk.finish_spill()
        for id in self.live:
            self.check_place(id, self.store.pin(self.readers[0], id))
            self.store.free(id)
        for reader in self.readers:
            self.store.disconnect(reader)
        answers = []
        self.store.allocate(Reader(), b"all", CAPACITY * PAGE, answers.append)
        assert [(place.offset, bool(place.path)) for place in answers] == [(0, False)]
        assert not self.disk.files


TestStore = Blobs.TestCase
TestStore.settings = settings(max_examples=80, deadline=None, derandomize=True)
