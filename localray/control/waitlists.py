"""Files each waiter under one resource that it lacks, so that a release finds whom it may help."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from localray.control.lanes import Lane
from localray.core.resources import Amounts

T = TypeVar("T")
Tier = TypeVar("Tier", bound=Hashable)

Lack = tuple[str, int]  # A resource, and how much of it the waiter needs at least.


class Waitlist(Generic[T, Tier]):
    """Each resource has a *line* for each tier, in which waiters stand in order of arrival."""

    def __init__(self) -> None:
        self._places: dict[T, tuple[Lack, Tier]] = {}
        self._lines: dict[str, dict[Tier, Lane[T]]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, waiter: T) -> bool:
        return waiter in self._places

    def waiters(self) -> list[T]:
        return list(self._places)

    def names(self) -> Iterable[str]:
        return self._lines.keys()

    def lines(self, name: str) -> dict[Tier, Lane[T]]:
        return self._lines.get(name, {})

    def lack_of(self, waiter: T) -> Lack | None:
        return self._places[waiter][0] if waiter in self._places else None

    def file(self, waiter: T, lack: Lack, tier: Tier) -> None:
        """A waiter that lacks what it did before keeps its place."""
        if self._places.get(waiter) != (lack, tier):
            self.discard(waiter)
            self._places[waiter] = lack, tier
            self._lines.setdefault(lack[0], {}).setdefault(tier, Lane()).append(waiter, (lack,))

    def discard(self, waiter: T) -> None:
        if waiter not in self._places:
            return
        (name, _), tier = self._places.pop(waiter)
        lines = self._lines[name]
        lines[tier].remove(waiter)
        if not lines[tier]:
            del lines[tier]
        if not lines:
            del self._lines[name]

    def first_lack(
        self, waiter: T, amounts: Amounts, *tests: Callable[[Amounts], object]
    ) -> Lack | None:
        """A resource that fails the earliest test that any fails, and if possible the filed one."""
        filed = self.lack_of(waiter)
        lacks = sorted(amounts, key=lambda lack: lack != filed)
        return next((lack for test in tests for lack in lacks if not test((lack,))), None)
