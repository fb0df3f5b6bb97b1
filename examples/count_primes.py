"""Count primes in a way that survives the death of any worker, actor or node but the driver's.

Three things make it so, and test_count_primes.py breaks each of them on purpose:

- A task that dies is run again.
- A sieve that is lost is made again by its task, since it is a result and not a `put`.
- The tally restarts from a file, and takes a repeated report only once.

    python examples/count_primes.py
"""

import json
import math
import tempfile
from pathlib import Path

import numpy as np

import localray as ray

BLOCK = 250_000


@ray.remote(max_retries=3)
def sieve(start, on_start):
    """Whether each number of the block is prime."""
    on_start()
    is_prime = np.ones(BLOCK, dtype=bool)
    is_prime[: max(0, 2 - start)] = False
    for factor in range(2, math.isqrt(start + BLOCK) + 1):
        first_multiple = max(factor * factor, start + -start % factor)
        is_prime[first_multiple - start :: factor] = False
    return is_prime


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
class Tally:
    def __init__(self, directory):
        self.file = Path(directory, "tally.json")
        self.counts = json.loads(self.file.read_text()) if self.file.exists() else {}

    def report(self, start, is_prime):
        self.counts[str(start)] = int(is_prime.sum())  # Not added: a retry may repeat a report.
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(self.counts))
        draft.replace(self.file)  # In one step, so that a crash never leaves half a file.

    def total(self):
        return sum(self.counts.values())


def start_sieves(blocks, on_start=lambda: None):
    """A ref for each block, by its first number. Tests hold the tasks through `on_start`."""
    return {start: sieve.remote(start, on_start) for start in range(0, blocks * BLOCK, BLOCK)}


def count(sieves, tally):
    ray.get([tally.report.remote(start, ref) for start, ref in sieves.items()])
    return ray.get(tally.total.remote())


if __name__ == "__main__":
    with ray.init(), tempfile.TemporaryDirectory() as directory:
        primes = count(start_sieves(blocks=40), Tally.remote(directory))
    print(f"There are {primes:,} primes below {40 * BLOCK:,}.")
