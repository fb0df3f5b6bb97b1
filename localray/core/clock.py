"""The one clock, which all processes of a host read alike. Other hosts' readings mean nothing."""

import time
from collections.abc import Callable
from functools import partial

Clock = Callable[[], float]

# Not time.monotonic: test suites patch and freeze that, and our timers must keep running.
now: Clock = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
