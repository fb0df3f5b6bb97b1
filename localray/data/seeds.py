"""The seeds of random steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from localray.data.checks import check_optional_count


@dataclass(frozen=True)
class RandomSeedConfig:
    """A seed that gives each pass another order, and each run of the program the same orders.

    Without `reseed_after_execution` it is a plain seed. `use_timestamp_as_default` has no effect.
    """

    seed: int | None = None
    reseed_after_execution: bool = True
    use_timestamp_as_default: bool = False


class Seeds:
    """The seed of each pass. The copies that the optimizer makes of a node share this object."""

    def __init__(self, given: int | RandomSeedConfig | None) -> None:
        config = given if isinstance(given, RandomSeedConfig) else RandomSeedConfig(given, False)
        check_optional_count("seed", config.seed, at_least=0)
        self._config = config
        self._passes = 0

    def draw(self) -> int:
        """Call it once in each pass, in the consumer, so that a task's retry draws the same."""
        seed = self._config.seed
        if seed is not None and not self._config.reseed_after_execution:
            return int(seed)
        self._passes += 1
        entropy = None if seed is None else [seed, self._passes]
        return int(np.random.default_rng(entropy).integers(2**63))
