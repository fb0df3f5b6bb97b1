"""Plants a bug in the real code, to prove that the simulator would notice it."""

import inspect
import textwrap
from typing import NamedTuple


class Bug(NamedTuple):
    """In which method, what to replace, with what, and what the simulator must then say."""

    method: object
    right: str
    wrong: str
    symptom: str
    also: "Bug | None" = None  # Its other half, if it takes two changes.

    def plant(self, monkeypatch):
        method, source = self.method, textwrap.dedent(inspect.getsource(self.method))
        assert source.count(self.right) == 1, f"{method.__qualname__} has changed: plant this anew"
        scope = {}
        source = f"from __future__ import annotations\n{source.replace(self.right, self.wrong)}"
        exec(source, method.__globals__, scope)
        monkeypatch.setattr(method, "__code__", scope[method.__name__].__code__)
        if self.also:
            self.also.plant(monkeypatch)
