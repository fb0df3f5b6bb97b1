"""Counts the total and the free resources of one node or one bundle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from localray.core.accelerators import kind_of
from localray.core.resources import CPU, GPU, MEMORY, UNIT, Amounts, amount_of

Shares = dict[str, int]  # Maps devices, which are mostly GPUs, to the amount of each.
Ignoring = Literal["nothing", "tasks", "everything"]


class Ledger:
    def __init__(self, total: Amounts, devices: Mapping[str, int]) -> None:
        self.total = dict(total)
        # The CPU count is negative while a task that lent its CPUs runs again beside the borrower,
        # and during an overdraft.
        self.available = dict(total)
        self.lasting: Counter[str] = Counter()  # Actors and bundles hold this. No recall frees it.
        self.lent = 0  # Blocked actors have lent these CPUs, which `lasting` leaves out meanwhile.
        self._all_gpus = {name: n for name, n in devices.items() if kind_of(name) == GPU}
        self._free_gpus = dict(self._all_gpus)
        self._free_others = {name: n for name, n in devices.items() if name not in self._all_gpus}

    def copy(self, names: Iterable[str], ignoring: Ignoring) -> Ledger:
        """A copy of these resources to try placements on."""
        amounts = tuple((name, self.room(name, ignoring)) for name in names)
        return Ledger(amounts, self._free_gpus if ignoring == "nothing" else self._all_gpus)

    def room(self, name: str, ignoring: Ignoring) -> int:
        """How much would be free if some of the present use had ended."""
        if ignoring == "nothing":
            return self.available.get(name, 0)
        return self.total.get(name, 0) - (self.lasting[name] if ignoring == "tasks" else 0)

    def load(self) -> float:
        """The share in use of its CPUs or of its memory, whichever is larger."""
        cpus, memory = self.total.get(CPU), self.total.get(MEMORY)
        free = self.available[CPU] / cpus if cpus else 0
        return 1 - (min(free, self.available[MEMORY] / memory) if memory else free)

    def could_ever_fit(self, amounts: Amounts) -> bool:
        return all(self.total.get(name, 0) >= amount for name, amount in amounts)

    def would_fit_after_tasks(self, amounts: Amounts) -> bool:
        total, lasting = self.total, self.lasting
        return all(total.get(name, 0) - lasting[name] >= amount for name, amount in amounts)

    def fits(self, amounts: Amounts) -> bool:
        for name, amount in amounts:
            if self.available.get(name, 0) < amount or (
                name == GPU and not self._pick_gpus(amount)
            ):
                return False
        return True

    def fits_with_owed_cpus(self, amounts: Amounts) -> bool:
        """Whether a task fits if it may also use the CPUs that are owed to a blocked actor.

        A new actor may have taken for good the CPUs that a blocked actor had lent. When the lender
        blocks again, tasks must still get those CPUs, or it would wait for ever.
        """
        if not self.lent:
            return False
        owed = min(self.lent, self.lasting[CPU] + self.lent - self.total.get(CPU, 0))
        return owed > 0 and self.fits(tuple((k, n - owed if k == CPU else n) for k, n in amounts))

    def take(self, amounts: Amounts, *, lasting: bool) -> Shares:
        self.book(amounts, 1, lasting=lasting)
        wanted = amount_of(GPU, amounts)
        shares = self._pick_gpus(wanted) if wanted else {}
        for device, share in shares.items():
            self._free_gpus[device] -= share
        return shares | self._take_others(amounts) if self._free_others else shares

    def give_back(self, amounts: Amounts, shares: Shares, *, lasting: bool) -> None:
        self.book(amounts, -1, lasting=lasting)
        for device, share in shares.items():
            (self._free_gpus if device in self._free_gpus else self._free_others)[device] += share

    def book(self, amounts: Amounts, sign: int, *, lasting: bool) -> None:
        for name, amount in amounts:
            self.available[name] -= sign * amount
            if lasting:
                self.lasting[name] += sign * amount

    def _take_others(self, amounts: Amounts) -> Shares:
        """The freest devices. Unlike GPUs, they never keep waiting what fits by its amount."""
        free, shares = self._free_others, {}
        for kind, amount in amounts:
            devices = sorted((d for d in free if kind_of(d) == kind), key=lambda d: -free[d])
            for device in devices[: -(-amount // UNIT)]:
                shares[device] = min(amount, UNIT)
                free[device] -= shares[device]
        return shares

    def _pick_gpus(self, amount: int) -> Shares:
        """Choose whole free devices, or for a fraction the fullest with room. It may find none."""
        share, count = min(amount, UNIT), -(-amount // UNIT)
        free = self._free_gpus
        devices = sorted((d for d in free if free[d] >= share), key=free.__getitem__)[:count]
        return dict.fromkeys(devices, share) if len(devices) == count else {}
