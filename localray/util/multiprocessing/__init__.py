"""A stand-in for `multiprocessing.Pool`."""

from multiprocessing import JoinableQueue, TimeoutError

from localray.util.multiprocessing.pool import Pool

__all__ = ["JoinableQueue", "Pool", "TimeoutError"]
