"""`multiprocessing.Pool`, on actors."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import localray
from localray.util.multiprocessing.results import (
    AsyncResult,
    Callback,
    Callbacks,
    IMapInlet,
    IMapIterator,
)
from localray.util.pools.job_pool import JobPool
from localray.util.pools.jobs import Job, JobFunction

__all__ = ["AsyncResult", "IMapIterator", "Pool"]

R = TypeVar("R")

_CHUNKS_PER_PROCESS = 4


class Pool:
    """The standard library's pool, with processes anywhere in the cluster.

    `processes` defaults to as many as the cluster has room for. `ray_remote_args` are the actor
    options of each. `ray_address` is joined if there is no runtime yet. `context` has no effect.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] | None = None,
        maxtasksperchild: int | None = None,
        context: object = None,
        ray_address: str | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
    ) -> None:
        if processes is not None and processes < 1:
            raise ValueError(f"Number of processes must be at least 1, but got {processes}.")
        if maxtasksperchild is not None and not (
            isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        ):
            raise ValueError(
                f"maxtasksperchild must be a positive int or None, but got {maxtasksperchild!r}."
            )
        if ray_address and not localray.is_initialized():
            localray.init(ray_address)
        initargs = () if initargs is None else initargs
        self._pool = JobPool(processes, initializer, initargs, maxtasksperchild, ray_remote_args)
        self._processes = self._pool.size  # Libraries read it.
        self._callbacks = Callbacks(self._pool)
        weakref.finalize(self, self._pool.close).atexit = False
        self._pool.wait_until_started()

    def apply(
        self,
        func: Callable[..., R],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        kwds: Mapping[str, Any] | None = None,
    ) -> R:
        """Call `func` in one of the processes. `kwds` is the standard name of Ray's `kwargs`."""
        return self.apply_async(func, args, kwargs, kwds=kwds).get()

    def apply_async(
        self,
        func: Callable[..., R],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callback: Callback | None = None,
        error_callback: Callback | None = None,
        *,
        kwds: Mapping[str, Any] | None = None,
    ) -> AsyncResult[R]:
        """As `apply`, without waiting."""
        call = () if args is None else tuple(args), {**(kwargs or {}), **(kwds or {})}
        function = JobFunction(func, "apply")
        return self._start(function, [call], lambda results: results[0], callback, error_callback)

    def map(
        self, func: Callable[[Any], R], iterable: Iterable[Any], chunksize: int | None = None
    ) -> list[R]:
        """`func` of each item, in order. A process takes `chunksize` items at a time."""
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Callable[[Any], R],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback | None = None,
        error_callback: Callback | None = None,
    ) -> AsyncResult[list[R]]:
        """As `map`, without waiting."""
        chunks = self._split(iterable, chunksize)
        return self._start(JobFunction(func, "map"), chunks, _concatenate, callback, error_callback)

    def starmap(
        self,
        func: Callable[..., R],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
    ) -> list[R]:
        """As `map`, where each item holds the arguments of a call."""
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Callable[..., R],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | Callback | None = None,
        callback: Callback | None = None,
        error_callback: Callback | None = None,
    ) -> AsyncResult[list[R]]:
        """As `starmap`, without waiting."""
        if callable(chunksize):  # Ray's has no chunksize, so its callbacks come one place sooner.
            chunksize, callback, error_callback = None, chunksize, error_callback or callback
        chunks = self._split(iterable, chunksize)
        return self._start(
            JobFunction(func, "starmap"), chunks, _concatenate, callback, error_callback
        )

    def imap(
        self, func: Callable[[Any], R], iterable: Iterable[Any], chunksize: int | None = 1
    ) -> IMapIterator[R]:
        """As `map`, but items are drawn as processes become free, and results come one by one."""
        return self._stream(func, iterable, chunksize, in_order=True)

    def imap_unordered(
        self, func: Callable[[Any], R], iterable: Iterable[Any], chunksize: int | None = 1
    ) -> IMapIterator[R]:
        """As `imap`, with the results in the order that they finish."""
        return self._stream(func, iterable, chunksize, in_order=False)

    def close(self) -> None:
        """Take no more work, and end the processes once they are done."""
        self._pool.close()

    def terminate(self) -> None:
        """Kill the processes. Unfinished results fail, without their callbacks."""
        self._pool.terminate()

    def join(self) -> None:
        """Wait for the processes to end, after `close` or `terminate`."""
        if not self._pool.is_closed:
            raise ValueError("Pool is still running. Call close() or terminate() before join().")
        self._pool.join()

    def __enter__(self) -> Pool:
        self._add(())
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.terminate()

    def __reduce__(self) -> tuple[Any, ...]:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def _add(self, jobs: Sequence[Job] | Iterator[Job]) -> None:
        if not self._pool.add(jobs):
            raise ValueError("Pool not running: it has been closed or terminated. Make a new one.")

    def _start(
        self,
        function: JobFunction,
        chunks: Sequence[object],
        combine: Callable[[list[Any]], R],
        callback: Callback | None,
        error_callback: Callback | None,
    ) -> AsyncResult[R]:
        result = AsyncResult(len(chunks), combine, self._callbacks.caller(callback, error_callback))
        receive = result._receive
        self._add([_Chunk(function, chunk, index, receive) for index, chunk in enumerate(chunks)])
        return result

    def _split(self, iterable: Iterable[Any], chunksize: int | None) -> list[Sequence[Any]]:
        items: Sequence[Any] = iterable if type(iterable) is range else list(iterable)
        size = self._chunksize(chunksize, len(items))
        return [items[start : start + size] for start in range(0, len(items), size)]

    def _stream(
        self,
        func: Callable[[Any], R],
        iterable: Iterable[Any],
        chunksize: int | None,
        *,
        in_order: bool,
    ) -> IMapIterator[R]:
        results: IMapIterator[R] = IMapIterator()
        size = self._chunksize(chunksize, len(iterable) if isinstance(iterable, Sequence) else 1)
        function, inlet = JobFunction(func, "map"), IMapInlet(results, in_order=in_order)
        self._add(_draw_jobs(self._pool, function, iter(iterable), size, inlet))
        return results

    def _chunksize(self, given: int | None, count: int) -> int:
        if given is None:
            return max(1, -(-count // (_CHUNKS_PER_PROCESS * self._processes)))
        if given < 1:
            raise ValueError(f"Chunksize must be 1+, not {given}.")
        return given


class _Chunk(Job):
    """A job whose outcome is one part of an `AsyncResult` or an `IMapIterator`."""

    __slots__ = ("_index", "_receive")

    def __init__(
        self,
        function: JobFunction,
        arguments: object,
        index: int,
        receive: Callable[[int, Any, BaseException | None], None],
    ) -> None:
        super().__init__(function, arguments)
        self._index = index
        self._receive = receive

    def _deliver(self, value: Any, error: BaseException | None) -> None:
        self._receive(self._index, value, error)


def _concatenate(chunks: list[list[R]]) -> list[R]:
    return list(itertools.chain.from_iterable(chunks))


def _draw_jobs(
    pool: JobPool,
    function: JobFunction,
    items: Iterator[Any],
    size: int,
    inlet: IMapInlet,
) -> Iterator[Job]:
    """Runs on the pool's feeder thread. An error from `items` is the last result."""
    count = 0
    try:
        while chunk := list(itertools.islice(items, size)):
            if pool.failure:  # There may be no end to the items.
                raise pool.failure
            job = _Chunk(function, chunk, count, inlet.receive)
            count += 1
            try:
                job.packed_arguments()  # Now, since the iterator may change an item that it reuses.
            except BaseException as error:
                job.finish(None, error)
            else:
                yield job
    except BaseException as error:
        inlet.receive(count, None, error)
        count += 1
    inlet.expect(count)
