"""The actors of one attempt. They start together and end together."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import localray
from localray.exceptions import ActorUnschedulableError, RayError, RaySystemError, RayTaskError
from localray.train import messages as m
from localray.train.backend import BackendConfig
from localray.train.control import blame, layout
from localray.train.execution.lookout import Lookout
from localray.train.execution.placement import Placement, is_placed
from localray.train.worker.rank import Program, TrainWorker, Whereabouts
from localray.train.worker.transfers import discard_downloads
from localray.util.pools.roster import PooledActor
from localray.util.pools.supervisor import ActorSupervisor
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

T = TypeVar("T")

_logger = logging.getLogger("localray.train")

_THREADS = 16  # Each actor has this many threads for its calls.
_DEADLINE_INTERVAL = 0.25  # Seconds between two looks at the deadlines.
_STACK_TIMEOUT = 2.0  # Seconds for a worker to say where it is.
_SHUTDOWN_TIMEOUT = 10.0  # Seconds for a backend's last calls, after training has succeeded.
_EXIT_TIMEOUT = 30.0  # Seconds for the workers' exit hooks.
# The wait for workers to start is explained only after this many times the usual patience, because
# a node's first import of torch can be slow.
_SLOW_START = 6
_STACKS_SHOWN = 4
_OWN_MODULES = ("localray.train.worker.rank",)


class Gang:
    """The workers of one attempt. A Backend is given this as its WorkerGroup."""

    def __init__(
        self, placement: Placement, bundle: dict[str, float], patience: float, lookout: Lookout
    ) -> None:
        self._lookout = lookout
        self._placement, self._bundle, self._patience = placement, bundle, patience
        self._supervisor = ActorSupervisor(localray.remote(max_concurrency=_THREADS)(TrainWorker))
        self._actors: list[PooledActor] = []  # By rank.
        self._places: list[Whereabouts] = []
        self._polls: dict[localray.ObjectRef[m.Delivery], int] = {}
        self._unpolled: set[int] = set()
        # Each function is to run on the node of its rank.
        self._cleanups: list[tuple[int, Callable[[], None]]] = []
        self._deadline = float("inf")  # The backend's calls are given up at this time.
        self._reservation = placement.reserve(lookout.check_notice)

    def __len__(self) -> int:
        return self._reservation.size

    @property
    def places(self) -> list[Whereabouts]:
        return self._places

    @property
    def node_ids(self) -> list[str]:
        return [place.node_id for place in self._places]

    @property
    def handles(self) -> list[Any]:
        return [actor.handle for actor in self._actors]

    # Starting

    def spawn(self, env: Mapping[str, Any], modules: Iterable[str], keeps_order: bool) -> None:
        """Start the processes, and give them their ranks."""
        preloaded = [*_OWN_MODULES, *modules, *env.get("preload_modules", ())]
        for index in range(len(self)):
            options = self._placement.actor_options(self._reservation, index)
            options["runtime_env"] = {**env, "preload_modules": preloaded}
            self._actors.append(self._supervisor.start(options=options))
        located = {rank: handle.locate.remote() for rank, handle in enumerate(self.handles)}
        self._places = self._gather(located, "start")
        if not keeps_order:
            order = layout.rank_order(self.node_ids, [place.gpus for place in self._places])
            self._actors = [self._actors[index] for index in order]
            self._places = [self._places[index] for index in order]
        self._lookout.node_ids = self.node_ids

    def assign(self, common: m.Assignment, shares_gpus: bool) -> None:
        nodes = self.node_ids
        gpus = [place.gpus for place in self._places]
        visible = layout.shared_gpus(nodes, gpus) if shares_gpus else {}
        calls = {}
        for rank, position in enumerate(layout.positions(nodes)):
            own = {"CUDA_VISIBLE_DEVICES": visible[nodes[rank]]} if nodes[rank] in visible else {}
            assignment = common._replace(position=position, variables=own)
            calls[rank] = self._actors[rank].handle.assign.remote(assignment)
        for rank, may_download in enumerate(self._gather(calls, "check the storage")):
            if may_download:
                self._cleanups.append((rank, partial(discard_downloads, common.series, rank)))

    def start(
        self, program: localray.ObjectRef[Program], config: BackendConfig, shards: list[Any]
    ) -> None:
        calls = {
            rank: handle.start.remote([program], config, shards[rank])
            for rank, handle in enumerate(self.handles)
        }
        self._gather(calls, "start training")
        self._unpolled = set(calls)

    # Training

    def deliveries(self) -> list[tuple[int, m.Delivery]]:
        """Wait a moment for news. This confirms the deliveries that the last call returned."""
        self._placement.runtime.check_connected()
        while self._unpolled:
            rank = self._unpolled.pop()
            self._polls[self._actors[rank].handle.poll.remote()] = rank
        found = []
        for ref in self._ready(list(self._polls), _DEADLINE_INTERVAL):
            rank = self._polls.pop(ref)
            if isinstance(delivery := self._outcome(rank, ref), m.Failed):
                delivery = m.Delivery([delivery])
            else:
                self._unpolled.add(rank)
            events = [self._opened(e) if type(e) is m.Returned else e for e in delivery.events]
            found.append((rank, delivery._replace(events=events)))
        return found

    def _opened(self, returned: m.Returned) -> m.Returned:
        """Fetch a rank's return value. Training has succeeded even if that cannot be loaded."""
        try:
            return returned._replace(value=returned.value and localray.get(returned.value)[0])
        except RayError as error:
            self._supervisor.check_runtime()
            _logger.warning(
                "The driver cannot load what the training function returned, so return_value is "
                "None. For a model, return its state_dict() on the CPU. %s",
                str(error).partition("\n")[0],
            )
            return returned._replace(value=None)

    def tell(self, rank: int, order: m.Order) -> None:
        """Send an order without waiting. If the worker has died, its poll reports that."""
        self._actors[rank].handle.obey.remote(order).future()

    def dismiss(self, rank: int) -> None:
        self._supervisor.kill(self._actors[rank])

    def stacks(self, ranks: Iterable[int]) -> str:
        calls = {rank: self._actors[rank].handle.stack.remote() for rank in sorted(set(ranks))}
        localray.wait(list(calls.values()), num_returns=len(calls), timeout=_STACK_TIMEOUT)
        ranks_by_stack: dict[str, list[int]] = {}
        for rank, call in calls.items():
            try:
                stack = localray.get(call, timeout=0)
            except RayError:
                call.future()
                stack = f"  It does not answer. Try: localray stack --pid {self._places[rank].pid}"
            ranks_by_stack.setdefault(stack, []).append(rank)
        # The rank that is somewhere else than all the others is the one to look at.
        shown = sorted(ranks_by_stack.items(), key=lambda item: len(item[1]))[:_STACKS_SHOWN]
        return "".join(f"\n{self._name(group).capitalize()}:\n{stack}" for stack, group in shown)

    # Ending

    def stop(self, shut_down: Callable[[], object], has_finished: bool) -> None:
        """When this returns the processes are gone, and so their GPUs and ports are free."""
        try:
            if not has_finished:  # The workers may be stuck, and must not write anything more.
                self._clean_up_draining_nodes()
                self._supervisor.kill_all()
            self._deadline = time.monotonic() + _SHUTDOWN_TIMEOUT
            try:
                shut_down()
            except Exception as error:
                is_expected = not has_finished or len(self._supervisor.roster.actors) < len(self)
                level = logging.DEBUG if is_expected else logging.WARNING
                _logger.log(level, "The backend did not shut down cleanly: %s", error)
            if has_finished:
                self._let_exit()
        finally:
            self._supervisor.kill_all()
            with contextlib.suppress(RayError):  # A runtime that has ended holds nothing.
                self._placement.release(self._reservation)
                self._clean_up()

    def _let_exit(self) -> None:
        """Let the workers run their exit hooks, in which trackers upload and libraries tidy up."""
        self._placement.runtime.check_connected()
        exits = []
        for rank, actor in enumerate(self._actors):
            if actor in self._supervisor.roster.actors:
                self.tell(rank, m.Flush())  # It ends the poll that is under way.
                # This call always ends with the actor's death, which tools would show as a failure.
                terminate = actor.handle.__ray_terminate__.options(enable_task_events=False)
                exits.append(terminate.remote())
                exits[-1].future()
        localray.wait(exits, num_returns=len(exits), timeout=_EXIT_TIMEOUT)

    def _clean_up_draining_nodes(self) -> None:
        """Have the workers on draining nodes clean up before they are killed.

        Such a node takes no new task, so this cannot be done afterwards.
        """
        if not (self._cleanups and self._placement.runtime.is_connected):
            return
        draining = localray.util.draining_nodes()
        calls = [
            self._actors[rank].handle.execute_or_raise.remote(cleanup)
            for rank, cleanup in self._cleanups
            if self.node_ids[rank] in draining
        ]
        for call in calls:
            call.future()
        if calls:
            localray.wait(calls, num_returns=len(calls), timeout=_STACK_TIMEOUT)

    def _clean_up(self) -> None:
        self._placement.runtime.check_connected()
        for poll in self._polls:
            poll.future()  # This marks as seen the error that killing the worker has caused.
        calls = [
            localray.remote(num_cpus=0)(_call)
            .options(scheduling_strategy=NodeAffinitySchedulingStrategy(self.node_ids[rank], False))
            .remote(cleanup)
            for rank, cleanup in self._cleanups
        ]
        for call in calls:
            call.future()
        if calls:
            localray.wait(calls, num_returns=len(calls), timeout=_SHUTDOWN_TIMEOUT)

    # For backends

    def execute(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        return self._execute(range(len(self)), partial(fn, *args, **kwargs))

    def execute_single(self, rank: int, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self._execute([rank], partial(fn, *args, **kwargs))[0]

    def execute_async(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        return [self.execute_single_async(rank, fn, *args, **kwargs) for rank in range(len(self))]

    def execute_single_async(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._placement.runtime.check_connected()
        return self._actors[rank].handle.execute_or_raise.remote(partial(fn, *args, **kwargs))

    def get_resources_per_worker(self) -> dict[str, float]:
        return dict(self._bundle)

    def _execute(self, ranks: Iterable[int], call: partial[T]) -> list[T]:
        self._placement.runtime.check_connected()
        calls = {rank: self._actors[rank].handle.execute.remote(call) for rank in ranks}
        return self._gather(calls, f"finish {getattr(call.func, '__name__', call.func)}()")

    def _gather(self, calls: dict[int, localray.ObjectRef[Any]], purpose: str) -> list[Any]:
        """Wait for a call on each rank, and return the results.

        This raises at the first failure, since the other ranks may wait for the failed one for
        ever.
        """
        pending, results = {ref: rank for rank, ref in calls.items()}, {}
        explain_at = time.monotonic() + self._patience * (1 if self._places else _SLOW_START)
        try:
            while pending:
                for ref in self._ready(list(pending), _DEADLINE_INTERVAL):
                    rank = pending.pop(ref)
                    results[rank] = self._outcome(rank, ref)
                failures = {rank: each for rank, each in results.items() if type(each) is m.Failed}
                if failures:
                    raise blame.error_of(failures)
                if not pending:
                    break
                if not self._places:
                    self._check_placed(min(pending.values()))
                text = f"{blame.name_ranks(pending.values())} to {purpose}"
                if time.monotonic() > self._deadline:
                    raise TimeoutError(f"Gave up waiting for {text}.")
                if time.monotonic() > explain_at:
                    explain_at = float("inf")
                    stacks = self.stacks(pending.values()) if self._places else ""
                    _logger.warning("Still waiting for %s.%s", text, stacks)
        finally:
            for ref in pending if self._placement.runtime.is_connected else ():
                ref.future()
        return [results[rank] for rank in calls]

    def _check_placed(self, rank: int) -> None:
        """Fail if a node has died before its actor started, as the actor would wait for another."""
        if (group := self._reservation.group) and not is_placed(group):
            error = ActorUnschedulableError("A node of the workers has died before they started.")
            raise blame.error_of({rank: m.Failed(error, str(error))})

    def _ready(self, refs: list[Any], timeout: float) -> list[Any]:
        try:
            if not refs or not localray.wait(refs, timeout=timeout)[0]:
                return []
            return localray.wait(refs, num_returns=len(refs), timeout=0)[0]
        except ValueError:  # After shutdown(), the refs are stale.
            self._placement.runtime.check_connected()
            raise

    def _outcome(self, rank: int, ref: localray.ObjectRef[T]) -> T | m.Failed:
        try:
            return localray.get(ref)
        except RaySystemError:
            raise
        except RayTaskError as error:
            return m.Failed(error, str(error))
        except RayError as error:
            self._supervisor.check_runtime()
            if getattr(error, "preempted", False):
                self._lookout.on_overtaken(rank)
            return m.Failed(error, f"The worker of {self._name([rank])} has died. {error}")

    def _name(self, ranks: list[int]) -> str:
        if len(ranks) > 1 or not self._places:
            return blame.name_ranks(ranks)
        place = self._places[ranks[0]]
        return f"rank {ranks[0]} (pid {place.pid} on {place.host})"


def _call(function: Callable[[], None]) -> None:
    function()
