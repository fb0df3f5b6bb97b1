"""Control's reference table, against a model in which whatever can be reached is alive."""

import itertools
from collections import Counter
from functools import partial

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from localray.control.references import ReferenceTable
from localray.core.ids import TASK_ID_SIZE
from localray.protocol.values import Packed

CLIENTS = ["first", "second", "third"]

clients, attempts = st.sampled_from(CLIENTS), st.sampled_from([b"a", b"b"])
choices = st.integers(0, 20)
has_things = precondition(lambda self: self.made)


class Holds(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.references = ReferenceTable()
        self.ids = (b"%04d" % number for number in itertools.count())
        self.made = []
        self.roots = set()  # (holder, id)
        self.inside = {}
        self.pending = {}
        self.escrows = Counter()
        self.blobs, self.freed = set(), []
        self.heard = {}

    def alive(self):
        found = [id for _, id in self.roots]
        for id in found:
            found += self.inside.get(id, set()) - set(found)
        return set(found)

    def pick(self, choice):
        """Any thing that there has been, since a message may come too late."""
        return self.made[-1 - choice % len(self.made)]

    def new(self, client):
        self.made.append(id := next(self.ids))
        self.roots.add((client, id))
        return id

    @rule(client=clients)
    def add_blob(self, client):
        self.blobs.add(id := self.new(client))
        self.references.add(id, client, partial(self.freed.append, id))

    @rule(client=clients)
    def publish(self, client):
        id = self.new(client)
        self.pending[id], self.heard[id] = client, []
        self.references.publish(client, id, None)
        self.references.watch(id, self.heard[id].append)

    @precondition(lambda self: self.pending)
    @rule(choice=choices, contents=st.lists(choices, max_size=3))
    def resolve(self, choice, contents):
        id, alive = sorted(self.pending)[choice % len(self.pending)], self.alive()
        refs = tuple(inner for inner in map(self.pick, contents) if inner < id)  # So no cycles.
        del self.pending[id]
        self.inside[id] = set(refs) & alive
        self.references.resolve(id, value := Packed((), refs=refs))
        (heard,) = self.heard[id]
        assert heard == value if id in alive else heard.kind == "ObjectLostError"

    @has_things
    @rule(client=clients, choice=choices)
    def hold(self, client, choice):
        if (id := self.pick(choice)) in self.alive():
            self.roots.add((client, id))
        self.references.hold(client, [id])

    @has_things
    @rule(client=clients, choice=choices)
    def release(self, client, choice):
        self.roots.discard((client, self.pick(choice)))
        self.references.release(client, self.pick(choice))

    @has_things
    @rule(client=clients, attempt=attempts, choice=choices)
    def escrow(self, client, attempt, choice):
        if (id := self.pick(choice)) in self.alive():
            self.roots.add(((client, attempt), id))
        self.escrows[client, attempt] += 1
        self.references.escrow(client, attempt, [id])

    @rule(client=clients, attempt=attempts)
    def settle(self, client, attempt):
        self.escrows -= Counter([(client, attempt)])
        if not self.escrows[client, attempt]:
            self.roots = {root for root in self.roots if root[0] != (client, attempt)}
        self.references.settle(client, attempt)

    @rule(client=clients)
    def forget(self, client):
        orphans = {id for id, submitter in self.pending.items() if submitter == client}
        awaited = orphans & self.alive()
        holders = {client, *(key for key in self.escrows if key[0] == client)}
        self.roots = {root for root in self.roots if root[0] not in holders}
        self.escrows = Counter({key: n for key, n in self.escrows.items() if key not in holders})
        self.pending = {id: who for id, who in self.pending.items() if id not in orphans}
        self.references.forget(client)
        for id in awaited:
            assert [failure.kind for failure in self.heard[id]] == ["OwnerDiedError"]

    @invariant()
    def exactly_the_reachable_is_kept(self):
        self.references.check_invariants()
        alive = self.alive()
        assert len(self.references) == len(alive)
        assert sorted(self.freed) == sorted(self.blobs - alive)
        for id in set(self.made) - alive:
            self.references.watch(id, (answers := []).append)
            assert [failure.kind for failure in answers] == ["ObjectLostError"]

    def teardown(self):
        for client in CLIENTS:
            self.references.forget(client)
        assert len(self.references) == 0


TestDirectory = Holds.TestCase
TestDirectory.settings = settings(max_examples=60, deadline=None, derandomize=True)


def test_an_attempt_that_never_had_a_worker_settles_no_item_of_the_next():
    references, freed, call = ReferenceTable(), [], bytes(TASK_ID_SIZE)
    references.add(b"item", "worker", lambda: freed.append(True))
    references.escrow("caller", call + b"0001worker", [b"item"])
    references.release_all("worker")

    references.settle_items("caller", call, b"")
    assert not freed
    references.settle_items("caller", call, b"worker")
    assert freed
