"""Which ranges of the arena are free, and which have pages behind them."""

import mmap
from bisect import bisect_left

PAGE = mmap.PAGESIZE


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


class Allocator:
    """First fit from the lowest address, so freed space is reused while its pages are warm."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity // PAGE * PAGE
        self.used = 0
        # Invariant: (start, end) pairs in order, none empty and no two adjacent.
        self._free: list[tuple[int, int]] = [(0, self.capacity)] if self.capacity else []
        self._warm_until = 0
        self._warm_beyond: dict[int, int] = {}  # Start to end, of ranges written out of order.

    def allocate(self, size: int) -> int | None:
        size = whole_pages(size)
        for index, (start, end) in enumerate(self._free):
            if min(end, self.capacity) - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if start + size < end else []
                self.used += size
                return start
        return None

    def free(self, start: int, size: int) -> None:
        end = start + whole_pages(size)
        self.used -= end - start
        first = last = bisect_left(self._free, (start, end))
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        self._free[first:last] = [(start, end)]

    def would_fit(self, size: int, if_freed: list[tuple[int, int]]) -> bool:
        """Whether there would be room once these (start, size) blocks were freed."""
        ranges = [(start, start + whole_pages(length)) for start, length in if_freed]
        run_start = run_end = 0
        for start, end in sorted(self._free + ranges):
            run_start, run_end = (run_start if start == run_end else start), end
            if min(run_end, self.capacity) - run_start >= size:
                return True
        return False

    def is_warm(self, start: int, size: int) -> bool:
        return start + size <= self._warm_until

    def mark_warm(self, start: int, size: int) -> None:
        end = start + whole_pages(size)
        if end <= self._warm_until:
            return
        self._warm_beyond[start] = max(end, self._warm_beyond.get(start, 0))
        while self._warm_beyond and (lowest := min(self._warm_beyond)) <= self._warm_until:
            self._warm_until = max(self._warm_until, self._warm_beyond.pop(lowest))

    def stop_growing(self) -> None:
        """The system has refused more pages: make do with those that we have."""
        self.capacity = min(self.capacity, self._warm_until)
