"""A fault for tests: hold back a kind of message on its way into control."""

from collections import deque
from collections.abc import Callable

from localray.protocol.messages import Message
from localray.transport.reactor import Reactor

# `testing_asio_delay_us` may name these calls of Ray's. Each maps to the message that does its job.
_RAY_CALLS = {
    "CreateActor": "CreateActor",
    "CreatePlacementGroup": "CreateGroup",
    "InternalKVDel": "KeyValueDelete",
    "InternalKVGet": "KeyValueGet",
    "InternalKVPut": "KeyValuePut",
    "RegisterActor": "CreateActor",
    "RemovePlacementGroup": "RemoveGroup",
    "RequestWorkerLease": "WantLeases",
}


def parse(setting: str) -> dict[str, float]:
    """Read `Service.Call=LEAST:MOST,...`, in microseconds. Each delay is the LEAST, in seconds."""
    delays = {}
    for item in filter(None, setting.split(",")):
        name, _, bounds = item.partition("=")
        call, least = name.rpartition(".")[2], bounds.partition(":")[0]
        if call not in _RAY_CALLS or not least.isdigit():
            raise ValueError(
                f"testing_asio_delay_us cannot have {item!r}. Write CALL=MICROSECONDS:MICROSECONDS "
                f"with one of: {', '.join(_RAY_CALLS)}."
            )
        delays[_RAY_CALLS[call]] = int(least) / 1e6
    return delays


class DelayLine:
    """Delays the messages of one connection but keeps their order, which the protocol relies on."""

    def __init__(
        self, reactor: Reactor, delays: dict[str, float], deliver: Callable[[Message], None]
    ) -> None:
        self._reactor = reactor
        self._delays = delays
        self._deliver = deliver
        self._held: deque[Message] = deque()

    def receive(self, message: Message) -> None:
        if not (self._delays or self._held):
            self._deliver(message)
            return
        self._held.append(message)
        if len(self._held) == 1:
            self._advance()

    def flush(self) -> None:
        while self._held:
            self._deliver(self._held.popleft())

    def _advance(self, is_due: bool = False) -> None:
        while self._held:
            if not is_due and (delay := self._delays.get(type(self._held[0]).__name__)):
                self._reactor.call_later(delay, self._advance, True)
                return
            is_due = False
            self._deliver(self._held.popleft())
