"""`ray._common.test_utils`."""

import asyncio
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from localray.api import remote
from localray.core.clock import now


@remote(num_cpus=0)
class SignalActor:
    """An event that any process can set or wait for."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self._waiters = 0

    async def send(self, clear: bool = False) -> None:
        """With `clear`, only those that are waiting now go on."""
        self._event.set()
        if clear:
            self._event.clear()

    async def wait(self, should_wait: bool = True) -> None:
        self._waiters += 1
        try:
            if should_wait:
                await self._event.wait()
        finally:
            self._waiters -= 1

    async def cur_num_waiters(self) -> int:
        return self._waiters


def wait_for_condition(
    condition_predictor: Callable[..., object],
    timeout: float = 10,
    retry_interval_ms: float = 100,
    raise_exceptions: bool = False,
    **kwargs: Any,
) -> None:
    """Call the function until it returns something true. An exception counts as false."""
    deadline, last_error = now() + timeout, ""
    while True:
        try:
            if condition_predictor(**kwargs):
                return
        except Exception:
            if raise_exceptions:
                raise
            last_error = f" Last exception: {traceback.format_exc()}"
        if now() >= deadline:
            raise RuntimeError(f"The condition wasn't met before the timeout expired.{last_error}")
        time.sleep(retry_interval_ms / 1000)


def run_string_as_driver(
    driver_script: str,
    env: Mapping[str, str] | None = None,
    encode: str = "utf-8",
    timeout: float | None = 300,
) -> str:
    """Run a program and return its stdout and stderr. Raises CalledProcessError if it fails."""
    driver = subprocess.run(
        [sys.executable, "-"],
        input=driver_script.encode(encode),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env,
        timeout=timeout,
    )
    output = driver.stdout.decode(encode, errors="replace")
    if driver.returncode:
        print(output, file=sys.stderr)  # The exception's message leaves it out.
    driver.check_returncode()
    return output
