"""Which ranges of the arena are free, and which have pages behind them."""

import mmap
from bisect import bisect_left, insort

PAGE = mmap.PAGESIZE

Range = tuple[int, int]


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


class _Ranges:
    """A set of positions, as (start, end) pairs in order, with no two adjacent."""

    def __init__(self) -> None:
        self.pairs: list[Range] = []

    def touching(self, start: int, end: int) -> slice:
        """Where the pairs are that overlap this range, or adjoin it."""
        first = bisect_left(self.pairs, (start,))
        if first and self.pairs[first - 1][1] >= start:
            first -= 1
        return slice(first, bisect_left(self.pairs, (end + 1,), first))

    def add(self, start: int, end: int) -> tuple[Range, list[Range]]:
        """Returns the pair that now includes the range, and the pairs that it has replaced."""
        place = self.touching(start, end)
        if old := self.pairs[place]:
            start, end = min(start, old[0][0]), max(end, old[-1][1])
        self.pairs[place] = [(start, end)]
        return (start, end), old


class Allocator:
    """Takes the smallest free range that fits, so freed space is reused while its pages are warm.

    No step looks at all ranges, so a store with many blobs is as quick as one with few.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = self._full_capacity = capacity // PAGE * PAGE
        self.used = 0
        self._free = _Ranges()
        self._by_size: list[tuple[int, int]] = []  # The size and start of each free range.
        self._warm = _Ranges()
        self._withheld = _Ranges()  # Free, but beyond the capacity while that is reduced.
        self._add_free(0, self.capacity)

    def allocate(self, size: int) -> int | None:
        size = whole_pages(size)
        index = bisect_left(self._by_size, (size,))
        if index == len(self._by_size):
            return None
        length, start = self._by_size.pop(index)
        del self._free.pairs[bisect_left(self._free.pairs, (start,))]
        self._add_free(start + size, start + length)
        self.used += size
        return start

    def free(self, start: int, size: int) -> None:
        size = whole_pages(size)
        self.used -= size
        self._add_free(start, start + size)

    def would_fit(self, size: int, if_freed: list[tuple[int, int]]) -> bool:
        """Whether there would be room once these (start, size) blocks were freed."""
        runs, longest = _Ranges(), self._by_size[-1][0] if self._by_size else 0
        for start, length in sorted(if_freed):
            end = start + whole_pages(length)
            for pair in ((start, end), *self._free.pairs[self._free.touching(start, end)]):
                (run_start, run_end), _ = runs.add(*pair)
                longest = max(longest, min(run_end, self.capacity) - run_start)
        return longest >= size

    def is_warm(self, start: int, size: int) -> bool:
        nearby = self._warm.pairs[self._warm.touching(start, start)]
        return bool(nearby) and start + size <= nearby[0][1]

    def mark_warm(self, start: int, size: int) -> None:
        self._warm.add(start, start + whole_pages(size))

    def stop_growing(self) -> None:
        """The system has refused more pages: make do with those at the front, which we have."""
        front = self._warm.pairs[self._warm.touching(0, 0)]
        if (capacity := front[0][1] if front else 0) < self.capacity:
            self.capacity = capacity
            ranges, self._free.pairs, self._by_size = self._free.pairs, [], []
            for start, end in ranges:
                self._add_free(start, end)

    def grow_again(self) -> None:
        self.capacity = self._full_capacity
        ranges, self._withheld.pairs = self._withheld.pairs, []
        for start, end in ranges:
            self._add_free(start, end)

    def _add_free(self, start: int, end: int) -> None:
        if end > max(start, self.capacity):
            self._withheld.add(max(start, self.capacity), end)
            end = self.capacity
        if start < end:
            (start, end), replaced = self._free.add(start, end)
            for old_start, old_end in replaced:
                del self._by_size[bisect_left(self._by_size, (old_end - old_start, old_start))]
            insort(self._by_size, (end - start, start))
