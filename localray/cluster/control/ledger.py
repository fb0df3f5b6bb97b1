"""The books of one set of resources."""

from collections import Counter

from localray.core.resources import Amounts


class Ledger:
    def __init__(self, total: Amounts) -> None:
        self.total = dict(total)
        # Negative while a task that lent its CPUs is running again beside the borrower.
        self.available = dict(total)
        self.lasting: Counter[str] = Counter()  # Held by actors, so no recall brings it back.

    def could_ever_fit(self, amounts: Amounts) -> bool:
        return all(self.total.get(name, 0) >= amount for name, amount in amounts)

    def would_fit_after_tasks(self, amounts: Amounts) -> bool:
        total, lasting = self.total, self.lasting
        return all(total.get(name, 0) - lasting[name] >= amount for name, amount in amounts)

    def fits(self, amounts: Amounts) -> bool:
        return all(self.available.get(name, 0) >= amount for name, amount in amounts)

    def take(self, amounts: Amounts, *, lasting: bool) -> None:
        self._book(amounts, 1, lasting)

    def give_back(self, amounts: Amounts, *, lasting: bool) -> None:
        self._book(amounts, -1, lasting)

    def _book(self, amounts: Amounts, sign: int, lasting: bool) -> None:
        for name, amount in amounts:
            self.available[name] -= sign * amount
            if lasting:
                self.lasting[name] += sign * amount
