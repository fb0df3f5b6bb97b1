"""Ray's tqdm for tasks and actors. Here tqdm itself stays readable, so this only wraps it."""

import importlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

__all__ = ["safe_print", "tqdm"]

safe_print = print


class tqdm:
    """A progress bar, which can also be an actor. `position` has no effect."""

    def __init__(
        self,
        iterable: Iterable[Any] | None = None,
        desc: str | None = None,
        total: int | None = None,
        unit: str | None = None,
        position: int | None = None,
        flush_interval_s: float | None = None,
    ) -> None:
        self._iterable = iterable
        self._bar: Any = None
        try:
            make = importlib.import_module("tqdm").tqdm
        except ImportError:
            warnings.warn("Progress bars need tqdm: pip install tqdm", stacklevel=2)
            return
        interval = 0.1 if flush_interval_s is None else flush_interval_s
        self._bar = make(iterable, desc, total, unit=unit or "it", mininterval=interval)

    @property
    def n(self) -> int:
        return 0 if self._bar is None else int(self._bar.n)

    @property
    def total(self) -> int | None:
        return None if self._bar is None else self._bar.total

    @total.setter
    def total(self, total: int | None) -> None:
        if self._bar is not None:
            self._bar.total = total

    def set_description(self, desc: str) -> None:
        self._call("set_description", desc)

    def update(self, n: int = 1) -> None:
        self._call("update", n)

    def refresh(self) -> None:
        self._call("refresh")

    def close(self) -> None:
        self._call("close")

    def __iter__(self) -> Iterator[Any]:
        if self._iterable is None:
            raise ValueError("This bar was given no iterable. Pass one, or call update().")
        return iter(self._iterable if self._bar is None else self._bar)

    def _call(self, method: str, *arguments: object) -> None:
        if self._bar is not None:
            getattr(self._bar, method)(*arguments)
