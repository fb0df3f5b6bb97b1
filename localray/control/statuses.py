"""What libraries have last said of their work through `util.publish_status`, undecoded."""

from collections import OrderedDict
from collections.abc import Collection

from msgspec.structs import replace

from localray.control.recent import Recent
from localray.protocol.messages import ShowStatus, Status

# Each section has its own budget, so that many short pipelines displace no training run.
_SECTIONS_KEPT = 16
_ENDED_KEPT, _ENDED_BYTES = 50, 2**19


class Statuses:
    def __init__(self) -> None:
        self.open: dict[bytes, dict[int, Status]] = {}  # By client, which has only so many.
        self._ended: OrderedDict[str, Recent[tuple[bytes, int], Status]] = OrderedDict()

    def update(self, client: bytes, job: bytes, news: ShowStatus) -> None:
        own = self.open.setdefault(client, {})
        rows = news.rows
        if news.trouble and news.number in own:
            rows = own[news.number].rows
        status = own[news.number] = Status(
            client, job, news.number, news.section, rows, news.trouble
        )
        if news.is_last:
            self._end(replace(status, standing="closed"))
            del own[news.number]
            if not own:
                del self.open[client]

    def forget(self, client: bytes) -> None:
        for status in self.open.pop(client, {}).values():
            self._end(replace(status, standing="orphaned"))

    def listing(self, silent: Collection[bytes]) -> list[Status]:
        """The open ones, and then the others from the latest back."""
        return [
            *(
                replace(status, standing="silent") if client in silent else status
                for client, own in self.open.items()
                for status in own.values()
            ),
            *(status for ended in self._ended.values() for status in reversed(ended.values())),
        ]

    def _end(self, status: Status) -> None:
        ended = self._ended.pop(status.section, None) or Recent(_ENDED_KEPT, _ENDED_BYTES)
        ended.add((status.client, status.number), status, len(status.rows) + len(status.trouble))
        self._ended[status.section] = ended
        if len(self._ended) > _SECTIONS_KEPT:
            self._ended.popitem(last=False)
