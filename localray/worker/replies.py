"""Turns what a call returned or raised into its reply."""

from __future__ import annotations

import os
import pickle
import traceback
from collections.abc import Iterable, Sequence, Sized
from typing import Any

from localray.client.client import Client
from localray.client.objects.pickling import ErrorPickler
from localray.client.objects.serializer import Keeps
from localray.client.objects.store import Recipient
from localray.client.refs import Entry
from localray.core.text import byte_size, printable
from localray.exceptions import RayTaskError
from localray.protocol.messages import Call, Done, Escrow, Message
from localray.protocol.values import MOST_INLINE, Failure, Payload, Value, inline_size
from localray.worker.mailbox import Channel

_OUR_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep
_READ_ONLY_ENDINGS = ("destination is read-only\n", "array is read-only\n")  # numpy's and Cython's.
_READ_ONLY_HINT = (
    "Arrays that arrive as arguments or from get() are read-only, because processes share their "
    "memory. To change one, work on `array.copy()`, or get copies of all arguments with the "
    "option writable_args=True.\n"
)
_LONGEST_TRACEBACK = 100_000
_LONGEST_MESSAGE = 500

NOTHING = pickle.dumps(None)


class Replies:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._objects = client.objects
        self._serializer = client.serializer

    def pack(self, caller: bytes, call: Call, value: object, what: str) -> tuple[Payload, Keeps]:
        return self._serializer.pack(value, what, "value", (caller, call.id))

    def send(self, channel: Channel, message: Message) -> None:
        channel.reply((message,))

    def returned(self, caller: bytes, call: Call, result: Any, seconds: float) -> Done:
        count = call.options.num_returns if call.options else 1
        values: list[Value]
        try:
            if count == 1:
                value, keeps = self._serializer.pack(
                    result, "the result", "result", (caller, call.id)
                )
                values = [value]
            else:
                values, keeps = self._pack_several(result, count, (caller, call.id))
        except Exception as error:
            return self.raised(caller, call, error, seconds)
        if keeps or not self._objects.may_reply():
            self.confirm(caller, call, keeps)
        return Done(call.id, values, seconds)

    def raised(
        self,
        caller: bytes,
        call: Call,
        error: BaseException,
        seconds: float,
        also: Sequence[Entry] = (),
    ) -> Done:
        """`also` is what the values contain that will share the reply."""
        failure, keeps = self.describe(self._client.context.name_of(call), error)
        self.confirm(caller, call, (*keeps, *also))
        return Done(call.id, [failure], seconds, _calls_for_retry(call, error))

    def describe(self, name: str, error: BaseException) -> tuple[Failure, Keeps]:
        facts: dict[str, Any] = {"function_name": name, "pid": os.getpid()}
        facts["ip"] = self._client.context.node.ip
        if actor := self._client.context.actor:
            instance = self._client.context.instance
            shown = actor.class_name if instance is None else describe(instance)
            facts |= {"actor_id": actor.id.hex(), "actor_repr": shown}
        # An error that a nested task raised keeps its first cause.
        origin = error.cause if isinstance(error, RayTaskError) else error
        cause, keeps = self._pack_error(origin)
        return Failure("RayTaskError", format_error(error), cause, facts, _name(origin)), keeps

    def _pack_several(self, result: Any, count: int, to: Recipient) -> tuple[list[Value], Keeps]:
        if count == 0:
            return [NOTHING], ()
        if not isinstance(result, Iterable | Sized):
            raise TypeError(
                f"Task returned one {type(result).__name__}, but num_returns={count}. Return a "
                f"tuple of {count} values, or change num_returns."
            )
        results = result if isinstance(result, Sized) else list(result)
        if len(results) != count:
            raise ValueError(f"Task returned {len(results)} objects, but num_returns={count}.")
        packed = [self._serializer.pack(item, "a result", "result", to) for item in results]  # type: ignore[attr-defined]
        check_fit(count, sum(inline_size(value) for value, _ in packed))
        return [value for value, _ in packed], tuple(e for _, keeps in packed for e in keeps)

    def _pack_error(self, error: BaseException) -> tuple[Payload | None, Keeps]:
        pickler = ErrorPickler(self._serializer.modules)
        try:
            pickler.dump(error)
            return self._serializer.finish(pickler)
        except Exception:
            return None, ()  # The reader makes do with the traceback.

    def confirm(self, caller: bytes, call: Call, keeps: Sequence[Entry], item: bytes = b"") -> None:
        """Call before a value leaves. One that is yielded has an escrow under the item's id."""
        if keeps:
            ids = [entry.id for entry in keeps]
            self._objects.confirm(Escrow(caller, item or call.id, ids, call.attempt))
        elif not self._objects.may_reply():
            self._objects.confirm()


def check_fit(count: int, size: int) -> None:
    """Refuse results whose inline parts could not travel in one reply."""
    if size > MOST_INLINE:
        raise ValueError(
            f"The {count:,} results add up to {byte_size(size)} of small objects, more than one "
            "reply can carry. Yield them from a generator, with no num_returns."
        )


def describe(instance: object) -> str:
    try:
        return printable(repr(instance))[:500]
    except Exception:
        return object.__repr__(instance)


def _name(error: BaseException) -> str:
    try:
        message = str(error).strip()[:_LONGEST_MESSAGE]
    except Exception:
        message = ""
    return printable(type(error).__name__ + (message and f": {message}"))


def _calls_for_retry(call: Call, error: BaseException) -> bool:
    if not (call.options and call.options.retry_exceptions):
        return False
    try:
        return isinstance(error, pickle.loads(call.options.retry_exceptions))
    except Exception:
        return False  # A class that cannot be loaded here was not raised here either.


def format_error(error: BaseException) -> str:
    """The traceback, with its causes and contexts, less our own frames."""
    summary = traceback.TracebackException.from_exception(error)
    parts = [summary]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_OUR_FILES)]
        linked = (part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ()))
        parts += filter(None, linked)
    text = printable("".join(summary.format()))
    if isinstance(error, ValueError) and text.endswith(_READ_ONLY_ENDINGS):
        text += _READ_ONLY_HINT
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return text
