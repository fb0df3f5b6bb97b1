"""The order in which files are read."""

from __future__ import annotations

import random
from dataclasses import dataclass

from localray.data.checks import check_optional_count


@dataclass
class FileShuffleConfig:
    """Shuffles a reader's files. With a `seed`, the orders can be repeated.

    Each pass over the Dataset has another order, unless `reseed_after_execution` is false.
    `small_chunks_shuffle` has no effect.
    """

    seed: int | None = None
    reseed_after_execution: bool = True
    small_chunks_shuffle: bool = False

    def __post_init__(self) -> None:
        check_optional_count("seed", self.seed, at_least=0)

    def get_seed(self, execution_idx: int = 0) -> int | None:
        """The seed of one pass."""
        if self.seed is None or not self.reseed_after_execution:
            return self.seed
        return random.Random(f"{self.seed} {execution_idx}").getrandbits(32)

    @classmethod
    def _of(cls, shuffle: object) -> FileShuffleConfig | None:
        if shuffle is None or isinstance(shuffle, cls):
            return shuffle
        if shuffle != "files":
            raise ValueError(
                f"shuffle must be 'files' or a FileShuffleConfig, but got {shuffle!r}."
            )
        return cls()
