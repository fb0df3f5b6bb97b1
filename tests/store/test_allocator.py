"""The allocator, against a model that keeps a set of pages."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from localray.store.allocator import PAGE, Allocator
from tests.properties import quick

sizes = st.builds(lambda n, less: n * PAGE - less, st.integers(1, 6), st.sampled_from([0, 1, 99]))


def pages(start, size):
    return set(range(start // PAGE, -(-(start + size) // PAGE)))


class Pages(RuleBasedStateMachine):
    @initialize(count=st.integers(0, 24), spare=st.sampled_from([0, 1]))
    def start(self, count, spare):
        self.allocator = Allocator(count * PAGE + spare)
        self.limit = self.count = count
        self.blocks = {}
        self.written = set()

    def best_fit(self, size, ignoring=()):
        taken = {p for s, n in self.blocks.items() if s not in ignoring for p in pages(s, n)}
        free = set(range(self.limit)) - taken
        starts = [page for page in free if page - 1 not in free]
        runs = [(min(set(range(page, self.limit + 1)) - free) - page, page) for page in starts]
        return next((page * PAGE for count, page in sorted(runs) if count * PAGE >= size), None)

    @rule(size=sizes)
    def allocate(self, size):
        start = self.allocator.allocate(size)
        assert start == self.best_fit(size)
        if start is not None:
            self.blocks[start] = size

    @precondition(lambda self: self.blocks)
    @rule(data=st.data())
    def free(self, data):
        start = data.draw(st.sampled_from(sorted(self.blocks)))
        self.allocator.free(start, self.blocks.pop(start))

    @precondition(lambda self: self.blocks)
    @rule(data=st.data())
    def write(self, data):
        block = data.draw(st.sampled_from(sorted(self.blocks.items())))
        self.allocator.mark_warm(*block)
        self.written |= pages(*block)

    @precondition(lambda self: self.written)
    @rule()
    def stop_growing(self):
        self.allocator.stop_growing()
        self.limit = min(set(range(self.limit + 1)) - self.written | {self.limit})

    @rule()
    def grow_again(self):
        self.allocator.grow_again()
        self.limit = self.count

    @precondition(lambda self: self.blocks)
    @rule(size=sizes, data=st.data())
    def foresee(self, size, data):
        freed = data.draw(st.lists(st.sampled_from(sorted(self.blocks.items())), unique=True))
        fits = self.best_fit(size, ignoring=dict(freed)) is not None
        assert self.allocator.would_fit(size, freed) == fits

    @invariant()
    def use_is_counted(self):
        assert self.allocator.used == PAGE * sum(len(pages(*b)) for b in self.blocks.items())

    @invariant()
    def only_written_pages_are_warm(self):
        for block in self.blocks.items():
            assert not self.allocator.is_warm(*block) or pages(*block) <= self.written


TestAllocator = Pages.TestCase
TestAllocator.settings = quick
