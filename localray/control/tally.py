"""How many attempts of each function have ended, since the cluster started."""

from collections import Counter
from collections.abc import Iterable

from localray.protocol.messages import TaskCount

MOST_NAMES = 1000
LONGEST_NAME = 256
OTHERS = "(other)"


class Tally:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._ended: Counter[tuple[str, str, bool]] = Counter()

    def add(self, counts: Iterable[TaskCount]) -> None:
        self._add_to(self._ended, counts)

    def including(self, unfinished: Iterable[TaskCount]) -> list[TaskCount]:
        totals = self._ended.copy()
        self._add_to(totals, unfinished)
        return [TaskCount(*key, count) for key, count in totals.items()]

    def _add_to(self, totals: Counter[tuple[str, str, bool]], counts: Iterable[TaskCount]) -> None:
        for each in counts:
            name = each.name[:LONGEST_NAME]
            if len(self._names) < MOST_NAMES:
                self._names.add(name)
            totals[name if name in self._names else OTHERS, each.state, each.is_retry] += each.count
