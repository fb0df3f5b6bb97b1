"""Watches for the end of a gang's nodes: a drain of some, or a notice that the job will end."""

from __future__ import annotations

import math
from collections.abc import Sequence

import localray
from localray.train.errors import PreemptionError
from localray.train.preemption import PreemptionInfo
from localray.training.notice import Notice


class Lookout:
    """Remembers which of one gang's nodes are about to end, and when."""

    def __init__(self, notice: Notice) -> None:
        self.node_ids: Sequence[str] = ()  # By rank, once the gang has its processes.
        self.is_overtaken = False  # A worker has died with a node that was draining.
        self._notice = notice
        self._deadlines: dict[str, float] = {}  # A node stays here after it has ended.

    @property
    def has_notice(self) -> bool:
        return self._notice.is_given

    def look(self) -> PreemptionInfo | None:
        self._notice.pass_on_if_overdue()
        if self.has_notice:
            self._deadlines = dict.fromkeys(self.node_ids, math.inf) | self._deadlines
        draining = localray.util.draining_nodes() if self.node_ids else {}
        self._deadlines |= {node: draining[node] for node in draining if node in self.node_ids}
        return self._info() if self._deadlines else None

    def check_notice(self) -> None:
        """After a notice, no new gang is started."""
        if self.has_notice:
            raise self.error()

    def error(self) -> PreemptionError:
        return PreemptionError(self._info(), self.is_overtaken)

    def on_overtaken(self, rank: int) -> None:
        self.is_overtaken = True
        if self.node_ids:  # The deadline may have come before the first look.
            self._deadlines.setdefault(self.node_ids[rank], math.inf)

    def _info(self) -> PreemptionInfo:
        ranks = {
            node: [rank for rank, its_node in enumerate(self.node_ids) if its_node == node]
            for node in self._deadlines
        }
        deadline = min(self._deadlines.values(), default=math.inf)
        return PreemptionInfo(int(deadline * 1000) if deadline < math.inf else None, ranks)
