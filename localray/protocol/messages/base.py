"""What every message is."""

from typing import Any, Generic, TypeVar

from msgspec import Struct

R = TypeVar("R")


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Request(Message, Generic[R], kw_only=True):
    """A message that is answered once, with an `R`."""

    token: int = 0


class Response(Message):
    token: int
    body: Any
