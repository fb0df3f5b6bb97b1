"""Finds the oldest waiter that fits, without looking at the many that do not.

The waiters of a lane ask for the same resources, in different amounts. They are the leaves of a
binary tree, in order of arrival. Each branch knows its *floor*: for each resource, the least that
any waiter under it asks for. If the floor does not fit then none of them does, so a search skips
the branch. A search thus takes a number of steps that is logarithmic in the waiters, unless they
differ in several resources at once, and each lacks a different one.
"""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar, cast

from localray.core.resources import Amounts

T = TypeVar("T")


class Lane(Generic[T]):
    def __init__(self) -> None:
        self._slots: dict[T, int] = {}
        self._items: list[T | None] = []  # By slot. A waiter that has left leaves a gap.
        self._width = 1
        # The root is at 1, the children of n at 2n and 2n + 1, and the leaves from `_width` on.
        self._floors: list[Amounts | None] = [None, None]

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[T]:
        return iter(self._slots)

    @property
    def newest(self) -> T:
        return next(reversed(self._slots))

    @property
    def floor(self) -> Amounts:
        assert self._floors[1] is not None, "an empty lane has no floor"
        return self._floors[1]

    def append(self, item: T, amounts: Amounts) -> None:
        if len(self._items) == self._width:
            self._repack()
        slot = self._slots[item] = len(self._items)
        self._items.append(item)
        self._set(slot, amounts)

    def remove(self, item: T) -> None:
        slot = self._slots.pop(item)
        self._items[slot] = None
        self._set(slot, None)

    def find(self, fits: Callable[[Amounts], object], after: T | None = None) -> T | None:
        """The oldest waiter whose amounts fit. If any do, all smaller amounts must fit too."""
        slot = self._search(fits, 0 if after is None else self._slots[after] + 1)
        return None if slot is None else self._items[slot]

    def scan(self, fits: Callable[[Amounts], object]) -> Iterator[T]:
        """Each waiter that fits when its turn comes. Meanwhile any may leave, but none may join."""
        slot = self._search(fits, 0)
        while slot is not None:
            yield cast(T, self._items[slot])
            slot = self._search(fits, slot + 1)

    def _search(self, fits: Callable[[Amounts], object], first: int) -> int | None:
        floors = self._floors
        answers: dict[Amounts, bool] = {}
        branches = [(1, self._width)]  # Each comes with the number of its leaves.
        while branches:
            index, width = branches.pop()
            floor, end = floors[index], (index + 1) * width - self._width
            if floor is None or end <= first:
                continue
            if floor not in answers:
                answers[floor] = bool(fits(floor))
            if not answers[floor]:
                continue
            if width == 1:
                return end - 1
            branches += (2 * index + 1, width // 2), (2 * index, width // 2)
        return None

    def _set(self, slot: int, amounts: Amounts | None) -> None:
        floors, index = self._floors, self._width + slot
        while index and floors[index] != amounts:
            floors[index] = amounts
            amounts = _lower(amounts, floors[index ^ 1])
            index //= 2

    def _repack(self) -> None:
        """Close the gaps, and leave room for as many waiters again."""
        leaves = [self._floors[self._width + slot] for slot in self._slots.values()]
        self._items = list(self._slots)
        self._slots = {item: slot for slot, item in enumerate(self._slots)}
        self._width = width = 1 << (2 * len(leaves)).bit_length()
        floors = self._floors = [None] * (2 * width)
        floors[width : width + len(leaves)] = leaves
        for index in reversed(range(1, width)):
            floors[index] = _lower(floors[2 * index], floors[2 * index + 1])


def _lower(one: Amounts | None, other: Amounts | None) -> Amounts | None:
    if one is None or other is None or one == other:
        return other if one is None else one
    return tuple(map(min, one, other))
