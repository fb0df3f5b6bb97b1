"""A `concurrent.futures.Executor`, for code that has never heard of Ray."""

from __future__ import annotations

import concurrent.futures
import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any, ParamSpec, TypeVar

from localray.core.futures import new_future
from localray.util.pools.job_pool import JobPool
from localray.util.pools.jobs import Job, JobFunction

__all__ = ["Executor"]

P = ParamSpec("P")
R = TypeVar("R")


class Executor(concurrent.futures.Executor):
    """Stands in for `ProcessPoolExecutor`, with processes anywhere in the cluster.

    `max_workers` defaults to as many as the cluster has room for. `ray_remote_args` are the actor
    options of each, such as `{"num_gpus": 1}`. `mp_context` has no effect.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError(f"max_workers must be greater than 0, but got {max_workers}.")
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError(f"max_tasks_per_child must be an int, not {max_tasks_per_child!r}.")
            if max_tasks_per_child <= 0:
                raise ValueError(f"max_tasks_per_child must be >= 1, not {max_tasks_per_child}.")
        self._pool = JobPool(
            max_workers,
            initializer,
            initargs,
            max_tasks_per_child,
            ray_remote_args,
            describe_loss=_as_broken_pool,
            finishes_at_exit=True,
        )
        self._max_workers = self._pool.size  # Dask and others read it.
        self._unfinished: set[Future[Any]] = set()
        weakref.finalize(self, self._pool.close).atexit = False

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Run `fn(*args, **kwargs)` in the next process that is free."""
        if self._pool.failure:
            raise self._pool.failure.with_traceback(None)
        if isinstance(fn, JobFunction):  # From `map`.
            job = _FutureJob(fn, args[0], _MapFuture())
        else:
            job = _FutureJob(JobFunction(fn, "apply"), (args, kwargs), new_future())
        self._unfinished.add(job.future)
        job.future.add_done_callback(self._unfinished.discard)
        if not self._pool.add([job]):
            job.future.cancel()
            raise RuntimeError("cannot schedule new futures after shutdown")
        return job.future

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[R]:
        """As the builtin `map`, but in parallel. A process takes `chunksize` calls at a time."""
        if chunksize < 1:
            raise ValueError(f"chunksize must be >= 1, but got {chunksize}.")
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        function: Any = JobFunction(fn, "starmap")
        return _unchunk(super().map(function, chunks, timeout=timeout, **options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and end the processes once they are done. The runtime stays."""
        self._pool.close()
        if cancel_futures:
            for future in self._unfinished.copy():
                future.cancel()
        if wait:
            self._pool.join()


class _MapFuture(Future[Any]):
    """Remembers a cancel that came while its job was in a batch, which may yet give it back."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = new_future()._condition  # Ctrl-C cannot leave this one locked.
        self.is_unwanted = False

    def cancel(self) -> bool:
        self.is_unwanted = True
        return super().cancel()


class _FutureJob(Job):
    __slots__ = ("_was_claimed", "future")

    def __init__(self, function: JobFunction, arguments: object, future: Future[Any]) -> None:
        super().__init__(function, arguments)
        self.future = future
        self._was_claimed = False

    def claim(self) -> bool:
        if not self._was_claimed:
            self._was_claimed = True
            return self.future.set_running_or_notify_cancel()
        if isinstance(self.future, _MapFuture) and self.future.is_unwanted:
            self.finish(None, CancelledError())  # A running future cannot be cancelled.
        return not self.future.done()

    def _deliver(self, value: Any, error: BaseException | None) -> None:
        try:
            if error is None:
                self.future.set_result(value)
            else:
                self.future.set_exception(error)
        except BaseException:  # A future logs a callback's Exception, but not its sys.exit().
            logging.getLogger(__name__).exception("A callback of %r failed.", self.future)


def _unchunk(chunks: Iterator[list[R]]) -> Iterator[R]:
    """Keeps no result that it has yielded."""
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()


def _as_broken_pool(cause: BaseException) -> BaseException:
    from concurrent.futures.process import BrokenProcessPool

    error = BrokenProcessPool(f"A process of the executor died or could not start: {cause!r}")
    error.__cause__ = cause
    return error
