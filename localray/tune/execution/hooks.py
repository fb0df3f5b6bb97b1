"""Calls the callbacks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from localray.training import codec
from localray.tune.callback import Callback
from localray.tune.trial import Trial


class Hooks:
    """Events wait in a queue, so that callbacks hear of a result before its consequences."""

    def __init__(self, callbacks: Iterable[Callback], trials: list[Trial]) -> None:
        self.iteration = 0
        self._callbacks = list(callbacks)
        self._trials = trials
        self._queue: deque[tuple[str, dict[str, Any]]] = deque()
        self._methods: dict[str, list[Callable[..., None]]] = {}

    def post(self, hook: str, **arguments: Any) -> None:
        if self._listeners(hook):
            self._queue.append((hook, arguments))

    def deliver(self) -> None:
        while self._queue:
            hook, arguments = self._queue.popleft()
            for method in self._listeners(hook):
                method(iteration=self.iteration, trials=self._trials, **arguments)

    def setup(self, **info: Any) -> None:
        for callback in self._callbacks:
            callback.setup(**info)

    def end(self) -> None:
        for callback in self._callbacks:
            callback.on_experiment_end(trials=self._trials)

    def get_state(self) -> dict[str, Any]:
        states = ((name, callback.get_state()) for name, callback in self._named())
        return {name: codec.encode(state) for name, state in states if state is not None}

    def set_state(self, states: dict[str, Any]) -> None:
        for name, callback in self._named():
            if name in states:
                callback.set_state(codec.decode(states[name]))

    def _named(self) -> Iterable[tuple[str, Callback]]:
        """By class, so that no callback gets another's state when the list has changed."""
        seen: list[str] = []
        for callback in self._callbacks:
            seen.append(name := type(callback).__name__)
            yield f"{name}-{seen.count(name)}", callback

    def _listeners(self, hook: str) -> list[Callable[..., None]]:
        if hook not in self._methods:
            methods = (getattr(callback, hook) for callback in self._callbacks)
            empty = getattr(Callback, hook)
            self._methods[hook] = [m for m in methods if getattr(m, "__func__", m) is not empty]
        return self._methods[hook]
