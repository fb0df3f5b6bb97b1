"""The backend that `register_ray` registers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase

import localray
from localray.util.joblib.arrays import StoredArrays
from localray.util.pools import errors
from localray.util.pools.copying import PackedCopy, pack, pack_with_refs, unpack
from localray.util.pools.job_pool import capacity
from localray.util.pools.task_threads import TaskThreads

__all__ = ["RayBackend"]

Batch = Callable[[], list[Any]]


def joblib_batch(batch: PackedCopy, writable: bool, *arrays: Any) -> PackedCopy:
    given = [array.copy(order="K") for array in arrays] if writable else arrays
    return pack(errors.call_user_code(unpack(batch, given)))


_batch_task = localray.remote(joblib_batch)


class RayBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Each batch is a task with the options in `ray_remote_args`, and `n_jobs` run at a time."""

    supports_retrieve_callback = True

    def __init__(
        self,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads, **kwargs
        )
        self._options = dict(ray_remote_args or {})
        self._task = _batch_task.options(**self._options)
        self.parallel: joblib.Parallel = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning. Use -1 for every CPU.")
        if n_jobs is not None and n_jobs < 0:
            return max(capacity(self._options) + 1 + n_jobs, 1)
        return n_jobs or 1

    def configure(self, n_jobs: int = 1, parallel: joblib.Parallel = None, **settings: Any) -> int:
        if parallel is not self.parallel:
            # A `with` block gives one backend to all its Parallels, whose calls may overlap.
            own = copy.copy(self)
            own.parallel = parallel
            raise FallbackToBackend(own)
        self._size = self.effective_n_jobs(n_jobs)
        self._threshold = settings.get("max_nbytes")
        self._writable = settings.get("mmap_mode", "r") != "r"
        return self._size

    def start_call(self) -> None:
        self._threads = TaskThreads(self._size, "joblib")
        self._arrays = StoredArrays(self._threshold)

    def submit(
        self, func: Batch, callback: Callable[[Future[Any]], object] | None = None
    ) -> Future[list[Any]]:
        future = self._threads.submit(self._run, func, self._threads, self._arrays)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: Future[list[Any]]) -> list[Any]:
        return out.result()

    def stop_call(self) -> None:
        """joblib also calls this after an error or an interrupt, so cancel the batches left."""
        self._threads.stop()
        self._arrays.clear()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def _run(self, batch: Batch, threads: TaskThreads, arrays: StoredArrays) -> Any:
        packed, refs = pack_with_refs(batch, arrays.ref_to)
        try:
            return unpack(threads.get(self._task.remote(packed, self._writable, *refs)))
        except localray.exceptions.RayTaskError as raised:
            error = errors.original(raised)
        raise error
