"""Follows a wait from call to call, to its cause."""

from collections.abc import Callable
from typing import Any, NamedTuple

from localray.client import portability
from localray.client.owners import client_of
from localray.client.refs import ObjectRef
from localray.core.ids import TASK_ID_SIZE
from localray.protocol.values import Failure, blob_of
from localray.util.state.source import Ask, connect
from localray.util.state.waits import Step, Waits

_TIMEOUT = 30
_ENDS_SHOWN = 10  # Steps at each end of a long chain.
_LASTING = ("infeasible", "group", "resources")  # As last steps, no call's end will resolve these.

StepOf = Callable[[bytes], Step]


class Chain(NamedTuple):
    steps: dict[bytes, Step]
    loops_to: bytes | None = None  # The last step waits for this earlier one.
    is_deadlock: bool = False

    @property
    def cause(self) -> str:
        if self.loops_to:
            return "deadlock" if self.is_deadlock else "cycle"
        return next(reversed(self.steps.values())).kind

    def __str__(self) -> str:
        lines = [f"{n}. {step.text}" for n, step in enumerate(self.steps.values(), 1)]
        if len(middle := lines[_ENDS_SHOWN:-_ENDS_SHOWN]) > 1:
            lines[_ENDS_SHOWN:-_ENDS_SHOWN] = [f"({len(middle)} more steps)"]
        if self.loops_to:
            loop = f"step {len(self.steps)} waits for step {[*self.steps].index(self.loops_to) + 1}"
            lines.append(
                f"This is a deadlock: {loop}. It lasts until one of them is cancelled or killed."
                if self.is_deadlock
                else f"This is a cycle: {loop}. Something else, such as a timeout, may end it."
            )
        return "\n".join(lines)


def explain(ref: ObjectRef[Any]) -> str:
    """Say why a ref is not ready, step by step: each is what the one before it waits for.

    It does not wait for the ref. The text is for people, and its wording may change.
    """
    portability.note("util.explain")
    if not isinstance(ref, ObjectRef):
        raise TypeError(f"explain() expected an ObjectRef, but got {type(ref).__name__}.")
    entry = ref._entry
    client = client_of(entry)
    if entry.value is None or blob_of(entry.value):  # A stored value may be being made again.
        with connect(None, _TIMEOUT) as ask:
            chain = chain_from(ask, entry.id[:TASK_ID_SIZE])
        if chain.steps[entry.id[:TASK_ID_SIZE]].kind != "unknown":
            return str(chain)
        if not client.waiting.wait([entry], 1, 0):
            return str(chain)
    if isinstance(entry.value, Failure):
        return "It is ready, and holds an error, which get() raises."
    return "It is ready."


def chain_from(ask: Ask, id: bytes) -> Chain:
    return _confirmed(ask, [follow(Waits(ask).step, id)])[0]


def chains(ask: Ask, limit: int) -> list[Chain]:
    """Why each driver waits. Then one call of each name and state that those do not cover."""
    waits, found = Waits(ask), list[Chain]()
    names = dict(waits.everything())
    covered: set[tuple[str | None, str]] = set()
    for id, name in names.items():
        if len(found) < limit and (name, waits.step(id).kind) not in covered:
            found.append(follow(waits.step, id))
            covered.update((names.get(id), step.kind) for id, step in found[-1].steps.items())
    return _confirmed(ask, found)


def follow(step_of: StepOf, start: bytes) -> Chain:
    """Where a call waits for several, go to one that cannot finish, if there is one."""
    steps = _reachable(step_of, start)
    blocked = _unable_to_finish(steps, lambda step: False)
    hopeless = _unable_to_finish(steps, lambda step: step.kind in _LASTING and not step.after)
    chain, id = dict[bytes, Step](), start
    while id not in chain:
        chain[id] = step = steps[id]
        if not step.after:
            return Chain(chain)
        # A wait that can end is explained by a call that can, so a cycle beside it is passed by.
        is_stuck = id in hopeless or not step.needed
        id = max(
            step.after,
            key=lambda id: (
                (id in hopeless) == is_stuck,
                (id in blocked) == is_stuck,
                id not in chain,
            ),
        )
    cycle = [*chain][[*chain].index(id) :]
    return Chain(chain, id, blocked.issuperset(cycle))


def _reachable(step_of: StepOf, start: bytes) -> dict[bytes, Step]:
    steps, unvisited = dict[bytes, Step](), [start]
    while unvisited:
        if (id := unvisited.pop()) not in steps:
            steps[id] = step_of(id)
            unvisited += steps[id].after
    return steps


def _unable_to_finish(steps: dict[bytes, Step], never_ends: Callable[[Step], bool]) -> set[bytes]:
    """Play the future: finish every call that can, and see which are left."""
    missing = {id: step.needed + never_ends(step) for id, step in steps.items()}
    waiters: dict[bytes, list[bytes]] = {}
    for id, step in steps.items():
        for other in step.after:
            waiters.setdefault(other, []).append(id)
    finished = [id for id, count in missing.items() if not count]
    for id in finished:  # It grows as we go.
        for waiter in waiters.get(id, ()):
            missing[waiter] -= 1
            if not missing[waiter]:
                finished.append(waiter)
    return steps.keys() - finished


def _confirmed(ask: Ask, found: list[Chain]) -> list[Chain]:
    """Processes answer at different moments, so only a deadlock that is seen twice is one."""
    if not any(chain.is_deadlock for chain in found):
        return found
    step_of = Waits(ask).step
    again = [follow(step_of, next(iter(c.steps))) if c.is_deadlock else c for c in found]
    return [
        new._replace(is_deadlock=new.is_deadlock and new.steps.keys() == old.steps.keys())
        for old, new in zip(found, again, strict=True)
    ]
