"""The cluster's standing request for resources, as control keeps it."""

from typing import Any

import msgspec

from localray.protocol.messages import KeyValueGet, KeyValuePut
from localray.util.state.source import Ask

_SPACE, _KEY = b"autoscaler", b"request"

Request = list[dict[str, Any]]  # Each row has `resources`, a `label_selector` and a `count`.


def store(ask: Ask, request: Request) -> None:
    ask(KeyValuePut(_SPACE, _KEY, msgspec.json.encode(request), True))


def load(ask: Ask) -> Request:
    return msgspec.json.decode(ask(KeyValueGet(_SPACE, _KEY)) or b"[]", type=Request)
