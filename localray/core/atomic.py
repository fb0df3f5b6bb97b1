"""Runs several steps so that Ctrl-C cannot come between them.

Python raises KeyboardInterrupt, and switches threads, only while it runs bytecode. When one
function that is written in C drives others, as `list(map(...))` does, no bytecode runs until all
have returned. An interrupt then finds either all of the steps done, or none.

Invariant: every callable that is passed here is written in C, or is a `partial` of one that is.
A step that blocks, or that raises, ends the guarantee for those behind it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from functools import partial
from itertools import compress, islice
from operator import iadd, is_, methodcaller
from typing import Any, TypeVar

T = TypeVar("T")

_call = methodcaller("__call__")


def run_all(*steps: Callable[[], object]) -> None:
    """Call each step in turn."""
    list(map(_call, steps))


def joined(*steps: Callable[[], object]) -> Callable[[], object]:
    """One step that calls all of these, and can be used once."""
    return partial(list, map(_call, steps))


def append_to_both(first: deque[Any], item: object, second: deque[Any], other: object) -> None:
    """What `run_all` would do with two appends, at a third of the cost."""
    any(map(deque.append, (first, second), (item, other)))


def extend_each(targets: Iterable[MutableSequence[Any]], items: Iterable[Iterable[Any]]) -> None:
    """Extend each target by its items. An iterator among those must run no Python code."""
    list(map(iadd, targets, items))


def record_result(
    results: MutableSequence[T], function: Callable[[Any, Any], T], first: object, second: object
) -> None:
    """Append `function(first, second)`. A result that was returned to Python code could be lost."""
    results.extend(map(function, (first,), (second,)))


def record_next(results: MutableSequence[T], source: Iterator[T]) -> None:
    """Append the next item, so that two threads append their items in the order they drew them."""
    results.extend(islice(source, 1))


def call_if_still(
    owner: object, attribute: str, expected: object, function: Callable[[], object]
) -> bool:
    """Call the function only while the attribute is `expected`. False if its result is, too."""
    is_unchanged = map(is_, map(getattr, [owner], [attribute]), [expected])
    return any(map(_call, compress([function], is_unchanged)))


class Acquiring:
    """A base for context managers whose `__enter__` takes `_lock` as its very last step."""

    __slots__ = ("_lock",)
    _lock: Any

    def __enter__(self) -> None:
        # Python checks for signals after a call but not after unpacking, so no KeyboardInterrupt
        # can arrive between the acquire and the `with` block.
        [_] = map(self._lock.acquire, [True])
