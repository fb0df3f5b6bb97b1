"""Creating, finding, watching and ending actors."""

from localray.protocol.messages.base import Message, Request
from localray.protocol.specs import ActorSpec, Endpoint
from localray.protocol.values import Failure, Record, Value


class NamedActor(Record):
    id: bytes
    interface: bytes


class CreateActor(Request[NamedActor | None]):
    """Client to control. If the name is taken, the answer is the actor that has it."""

    spec: ActorSpec


class FindActor(Request[NamedActor | None]):
    """Client to control."""

    name: str
    namespace: str


class ListActorNames(Request[list[tuple[str, str]]]):
    """Client to control. The answer pairs namespaces with names."""


class KillActor(Request[None]):
    """Client to control. Answered once the process is gone."""

    actor: bytes
    no_restart: bool


class WatchActor(Message):
    """Caller to control, before its first call, and again when it has no handle left."""

    actor: bytes
    wanted: bool = True


class ActorUp(Message):
    """Control to the watchers, each time a constructor has returned."""

    actor: bytes
    worker: bytes
    endpoint: Endpoint


class ActorDown(Message):
    """Control to the watchers."""

    actor: bytes
    failure: Failure
    restarting: bool
    moving: bool = False  # It has begun none of the calls that it has not answered.


class BecomeActor(Message):
    """Control to a new worker."""

    lease: int
    spec: ActorSpec
    inputs: tuple[Value, ...]
    restarts: int


class Constructed(Message):
    """Actor to control, when its constructor has returned or raised."""

    failure: Failure | None


class ActorExiting(Message):
    """Actor to control: the coming exit is meant, so do not restart."""
