"""Callbacks that wait for an event. Each goes with its event, or earlier with whoever asked."""

from typing import Generic, TypeVar

E = TypeVar("E")
C = TypeVar("C")


class Waiters(Generic[E, C]):
    def __init__(self) -> None:
        self._callbacks: dict[E, dict[object, list[C]]] = {}
        self._events_of: dict[object, set[E]] = {}

    def add(self, event: E, asker: object, callback: C) -> None:
        self._callbacks.setdefault(event, {}).setdefault(asker, []).append(callback)
        self._events_of.setdefault(asker, set()).add(event)

    def pop(self, event: E) -> list[C]:
        by_asker = self._callbacks.pop(event, {})
        for asker in by_asker:
            self._events_of[asker].remove(event)
            if not self._events_of[asker]:
                del self._events_of[asker]
        return [callback for callbacks in by_asker.values() for callback in callbacks]

    def forget(self, asker: object) -> None:
        for event in self._events_of.pop(asker, ()):
            del self._callbacks[event][asker]
            if not self._callbacks[event]:
                del self._callbacks[event]
