"""Chooses the cluster that a question goes to, and the connection."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

from localray.client import current
from localray.client.client import Client
from localray.cluster.admin import Admin
from localray.core.clock import now
from localray.core.resources import check_amount
from localray.exceptions import GetTimeoutError
from localray.protocol.messages import Request

R = TypeVar("R")


class Ask(Protocol):
    def __call__(self, request: Request[R], /) -> R: ...


@contextmanager
def connect(address: str | None, timeout: float) -> Iterator[Ask]:
    if not isinstance(address, str | None):
        raise TypeError(f"address must be a str such as 'auto', but got {address!r}.")
    check_amount("timeout", timeout)
    client = current.client
    if client and address in (None, client.context.address):
        # On the client's own connection, the answer reflects all that this process has done.
        yield partial(_ask_as_client, client, timeout)
    else:
        with Admin(address or "auto") as admin:
            yield partial(admin.ask, timeout=timeout)


def _ask_as_client(client: Client, timeout: float, request: Request[Any]) -> Any:
    def start(finish: Callable[[Any], object]) -> None:
        client.control.connection.request(request, finish, lambda: finish(client.control.failure))

    try:
        return client.control.block(start, now() + timeout)
    except GetTimeoutError:
        message = f"The cluster at {client.context.address} did not answer within {timeout:g} s."
        raise TimeoutError(message) from None
