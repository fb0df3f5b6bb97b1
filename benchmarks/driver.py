"""The program that uses an engine: it starts it, runs workloads on request and shuts it down.

Requests come on stdin. Replies have a pipe of their own, since engines print. Both are JSON lines.
This process counts towards the engine's idle memory, so it imports little until asked to work.
"""

import json
import os
import sys
import time
from importlib import import_module

WARM_UP_SCALE = 0.1


def double(number: int) -> int:
    return 2 * number


def measure(ray: object, module: str, name: str, scale: float, arguments: list[int]) -> float:
    from benchmarks.workload import Meter, Workload

    workload: Workload = getattr(import_module(module), name)
    if not workload.warms_itself:
        workload.measure(ray, Meter(scale * WARM_UP_SCALE), *arguments)
    return workload.measure(ray, Meter(scale), *arguments)


def main(api: str, init_options: str, reply_fd: str) -> None:
    def reply(message: object) -> None:
        os.write(int(reply_fd), json.dumps(message).encode() + b"\n")

    os.set_inheritable(int(reply_fd), False)
    ray = import_module(api)

    start = time.perf_counter()
    ray.init(**json.loads(init_options))
    try:
        first_result = ray.get(ray.remote(double).remote(21))
        init_seconds = time.perf_counter() - start
        if first_result != 42:
            raise AssertionError(f"Wrong result: expected 42, got {first_result!r}")
        reply({"init_seconds": init_seconds, "version": ray.__version__})
        for request in sys.stdin:
            reply(measure(ray, **json.loads(request)))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
