"""Which actors a pool has, what state each is in, and which calls each has. It does no I/O."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from localray.util.engine import ObjectRef


class ActorState(Enum):
    STARTING = auto()  # It has answered no call yet, so it may still be waiting for resources.
    READY = auto()
    LOST = auto()  # A call found it dead or out of reach.
    DRAINING = auto()  # It is retiring, and its calls have yet to end.
    CLEANING_UP = auto()  # It is retiring, and is in its last call.
    ENDED = auto()  # It has left the roster. No other state follows.


@dataclass(eq=False)
class PooledActor:
    """Only the roster changes these fields, since it keeps indexes of them."""

    handle: Any
    state: ActorState
    calls: set[ObjectRef[Any]] = field(default_factory=set)


class ActorRoster:
    def __init__(self) -> None:
        # The dicts whose values are None serve as ordered sets.
        self.actors: dict[PooledActor, None] = {}  # In the order that they joined.
        self.idle: dict[PooledActor, None] = {}  # Ready with no call. The last to be freed is last.
        self.calls: dict[ObjectRef[Any], PooledActor] = {}  # The oldest is first.

    def add(self, handle: Any, state: ActorState = ActorState.READY) -> PooledActor:
        actor = PooledActor(handle, state)
        self.actors[actor] = None
        self._update_idle(actor)
        return actor

    def remove(self, actor: PooledActor) -> None:
        """Forget an actor and its calls."""
        self.set_state(actor, ActorState.ENDED)
        self.actors.pop(actor, None)
        while actor.calls:
            del self.calls[actor.calls.pop()]

    def set_state(self, actor: PooledActor, state: ActorState) -> None:
        if actor.state is not ActorState.ENDED:
            actor.state = state
            self._update_idle(actor)

    def add_call(self, actor: PooledActor, ref: ObjectRef[Any]) -> None:
        self.calls[ref] = actor
        actor.calls.add(ref)
        self._update_idle(actor)

    def remove_call(self, ref: ObjectRef[Any]) -> None:
        if actor := self.calls.pop(ref, None):
            actor.calls.remove(ref)
            self._update_idle(actor)

    def in_state(self, *states: ActorState) -> list[PooledActor]:
        return [actor for actor in self.actors if actor.state in states]

    def least_busy(self) -> PooledActor | None:
        """The ready actor with the fewest calls. Among equals it is the one that joined first."""
        ready = self.in_state(ActorState.READY)
        return min(ready, key=lambda actor: len(actor.calls), default=None)

    def _update_idle(self, actor: PooledActor) -> None:
        if actor.state is ActorState.READY and not actor.calls:
            self.idle[actor] = None
        else:
            self.idle.pop(actor, None)
