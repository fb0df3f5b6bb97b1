"""The two ways to run the calls of a stage: as tasks, and on a pool of actors."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import localray
from localray.data.compute import OVERDRAWING
from localray.data.execution.scheduler import UNREAD_BLOCKS, Call
from localray.data.execution.worker import Order, PoolWorker, Program, run_task
from localray.data.planning import Stage
from localray.data.task import logger
from localray.exceptions import ActorDiedError, RayError, RayTaskError
from localray.util.pools.roster import ActorRoster, ActorState, PooledActor
from localray.util.pools.supervisor import ActorSupervisor, Retirement

Stream = localray.ObjectRefGenerator[Any]

_RETRIES = 3  # The default of a task.
_RESTARTS = 20  # Rare crashes add up in a long run, but a constructor may crash every time.
_BACKPRESSURE = {"_generator_backpressure_num_objects": 2 * UNREAD_BLOCKS + 1}
_PAUSING = {**_BACKPRESSURE, "_generator_lends_cpus": True}
# The options of a pool's actors that also apply to the task which stands in for them.
_OF_TASKS_TOO = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "runtime_env"),
    *("scheduling_strategy", "label_selector", "placement_group", "placement_group_bundle_index"),
)
# Seconds that work which is no longer needed gets to end by itself, since killing costs a process.
_GRACE = 0.1
_KILLING = 10.0  # Seconds to wait for killed tasks, so that a sink can remove all that they wrote.
_DRAINING, _CLEANING_UP = 5.0, 30.0  # Seconds for an actor's cancelled calls, and for its hooks.


class Tasks:
    def __init__(
        self, stage: Stage, program: Program, options: Mapping[str, Any], *, pauses: bool
    ) -> None:
        self._stage = stage
        self._program = program
        self._options = {
            "name": str(stage),
            **OVERDRAWING,
            **options,
            **(_PAUSING if pauses else {}),
        }
        self._task: Any = None  # A stage that only passes spans on needs none.
        self._stored: Any = None

    def has_room(self) -> bool:
        return True

    def submit(self, call: Call) -> Stream:
        if not self._task:
            self._task = localray.remote(**{**self._options, **self._stage.compute.options})(
                run_task
            )
            self._stored = localray.put(self._program)
        stream: Stream = self._task.remote(self._stored, *_arguments(call))
        return stream

    def give_up_cpus(self) -> None:
        self._stage.give_up_cpus()
        self._task = None

    def on_done(self, stream: Stream, error: BaseException | None) -> None:
        pass

    def abandon(self, streams: Collection[Stream], grace: float = _GRACE) -> None:
        if not (ends := [stream.completed() for stream in streams]):
            return
        for stream in streams:
            stream.close()
        _, running = localray.wait(ends, num_returns=len(ends), timeout=grace)
        for end in running:
            # An interrupt could land in an import, and leave the worker with half a module.
            localray.cancel(end, force=True)
        _observe(ends, _KILLING)


class Actors:
    """Work goes only to an actor that has started, so one that finds no place holds nothing up."""

    def __init__(
        self, stage: Stage, program: Program, options: Mapping[str, Any], *, may_lose_blocks: bool
    ) -> None:
        assert stage.pool
        defaults = {"num_cpus": 0, "max_restarts": _RESTARTS, "max_task_retries": _RETRIES}
        self._takes_turns = may_lose_blocks and "max_concurrency" not in stage.compute.options
        if self._takes_turns:
            defaults["max_concurrency"] = stage.calls_per_actor + 1
        # An actor that has lost its node must run again, since calls and rebuilds wait for it.
        self._options = {**defaults, **options, "_overdraws_cpus": "on_restart"}
        self._stage = stage
        self._supervisor = self._new_supervisor()
        self._initial_size = stage.pool.initial_size
        self._program = localray.put(program)
        self._chosen: PooledActor | None = None
        self._abandoned: list[localray.ObjectRef[None]] = []
        self.most_started = 0

    def start(self) -> None:
        self._grow(self._initial_size)

    @property
    def _roster(self) -> ActorRoster:
        return self._supervisor.roster

    @property
    def is_stuck(self) -> bool:
        """Whether it has actors, none of which has started."""
        return 0 < len(self._roster.in_state(ActorState.STARTING)) == len(self._roster.actors)

    def give_up_cpus(self) -> None:
        self._supervisor.kill_all()
        self._stage.give_up_cpus()
        self._supervisor = self._new_supervisor()
        self.start()

    @property
    def starting(self) -> dict[localray.ObjectRef[Any], PooledActor]:
        """The ref that is ready once each new actor has been constructed."""
        starting = self._roster.in_state(ActorState.STARTING)
        return {ref: actor for actor in starting for ref in actor.calls}

    def on_started(self, ref: localray.ObjectRef[Any]) -> None:
        self._supervisor.collect(self._roster.calls[ref], ref)  # Raises a constructor's error.

    def has_room(self) -> bool:
        """It is asked only when there is work, so the pool doubles here while all are busy."""
        self._chosen = actor = self._roster.least_busy()
        if actor and not actor.calls:
            return True
        ready = len(self._roster.in_state(ActorState.READY))
        self._grow(min(max(self._initial_size, 2 * ready), self._stage.most_actors))
        if self._roster.in_state(ActorState.STARTING):
            return False  # Work queues behind other work only when no further actor is on its way.
        return actor is not None and len(actor.calls) < self._stage.calls_per_actor

    def submit(self, call: Call) -> Stream:
        assert self._chosen
        run = self._chosen.handle.run.options(**_BACKPRESSURE, _stand_in=self._stand_in)
        stream: Stream = run.remote(*_arguments(call))
        self._roster.add_call(self._chosen, stream.completed())
        return stream

    def on_done(self, stream: Stream, error: BaseException | None) -> None:
        actor = self._roster.calls.get(stream.completed())
        self._roster.remove_call(stream.completed())
        if actor and isinstance(error, ActorDiedError) and not isinstance(error, RayTaskError):
            self._supervisor.kill(actor)  # If the run may go on, another takes its place.

    def abandon(self, streams: Collection[Stream]) -> None:
        for stream in streams:
            self._abandoned.append(stream.completed())
            localray.cancel(stream)

    def retire_idle(self) -> None:
        """Let the actors that have no work clean up, and give back their resources."""
        self._supervisor.kill_all(ActorState.STARTING)
        for actor in list(self._roster.idle):
            self._retire(actor)
        if self._supervisor.retiring_count:
            self._supervisor.wait(0)

    def close(self) -> None:
        try:
            self._supervisor.kill_all(ActorState.STARTING)
            for actor in self._roster.in_state(ActorState.READY):
                self._retire(actor)
            while self._supervisor.retiring_count:
                self._supervisor.wait(None)
        finally:
            self._supervisor.kill_all()
        _observe(self._abandoned, _KILLING)

    @cached_property
    def _stand_in(self) -> Any:
        """A task that makes an actor's lost blocks again once the pool has ended."""
        given = {**self._options, **self._stage.compute.options}
        options = {name: given[name] for name in _OF_TASKS_TOO if name in given}
        strategy = options.get("scheduling_strategy")
        # A bundle or a node that the step names may have no CPU.
        is_pinned = strategy not in (None, "DEFAULT", "SPREAD") or "placement_group" in options
        if selector := options.get("label_selector"):
            without_cpus = [node for node in localray.nodes() if not node["Resources"].get("CPU")]
            is_pinned |= any(selector.keys() <= node["Labels"].keys() for node in without_cpus)
        if not (self._stage.compute.needs.keys() - {"memory"} or is_pinned):
            options["num_cpus"] = 1  # Otherwise any number of models could be loaded at once.
        program = self._program

        def stand_in(order: Order, *inputs: Any) -> Iterator[Any]:
            yield from run_task(localray.get(program), order, *inputs)

        return localray.remote(name=str(self._stage), **options)(stand_in)

    def _new_supervisor(self) -> ActorSupervisor:
        options = {**self._options, **self._stage.compute.options}
        return ActorSupervisor(localray.remote(**options)(PoolWorker))

    def _grow(self, size: int) -> None:
        if not self._roster.in_state(ActorState.STARTING, ActorState.READY):
            # The pipeline needs one actor, and can do without the others.
            self._supervisor.grow(1, self._program, self._takes_turns, options=OVERDRAWING)
        self._supervisor.grow(size, self._program, self._takes_turns)
        self.most_started = max(self.most_started, len(self._roster.actors))

    def _retire(self, actor: PooledActor) -> None:
        def report(answer: localray.ObjectRef[None]) -> bool:
            with contextlib.suppress(RayError):  # An actor that has died has nothing to clean up.
                try:
                    localray.get(answer)
                except RayTaskError as error:
                    logger.warning(f"The clean-up of {self._stage} failed: {error}")
            return False

        retirement = Retirement(
            _DRAINING, lambda handle: handle.close.remote(), _CLEANING_UP, report
        )
        self._supervisor.retire(actor, retirement)


def _arguments(call: Call) -> list[Any]:
    positions: dict[localray.ObjectRef[Any], int] = {}
    bounds = [
        (positions.setdefault(span.ref, len(positions)), span.start, span.stop)
        for span in call.inputs
    ]
    return [Order(call.index, call.origin, call.make, bounds), *positions]


def _observe(ends: list[localray.ObjectRef[None]], timeout: float) -> None:
    """Read the errors of abandoned calls, which the runtime would otherwise print as unhandled."""
    for end in localray.wait(ends, num_returns=len(ends), timeout=timeout)[0] if ends else ():
        with contextlib.suppress(RayError):
            localray.get(end)
