"""The other end of a connection, as code that does no I/O sees it."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from localray.protocol.messages import Message, Request

R = TypeVar("R")


class Peer(Protocol):
    """All that a state machine knows of a connection."""

    closed: bool
    is_remote: bool

    def send(self, message: Message) -> None: ...
    def close(self) -> None: ...
    def reply(self, request: Request[R], body: R) -> None: ...
    def hang_up(self) -> None: ...
    def close_when_heard(self) -> None: ...
    def request(
        self, request: Request[R], on_answer: Callable[[R], object], on_loss: Callable[[], object]
    ) -> None: ...


def ignore(*_: object) -> None:
    """A callback for when there is nothing to do."""
