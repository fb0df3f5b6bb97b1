"""Samplers, which say how the values of a domain are distributed.

Tune's own samplers only describe a distribution, and each kind of domain draws from it.
"""

from __future__ import annotations

import numbers
import random
import sys
from typing import Any

from localray.training.checks import check_number, check_type

LARGEST = 1e100  # Well within floats, so that the arithmetic of a draw stays within them too.
_OTHER_NAME = {"integers": "randint", "randint": "integers", "rand": "random"}


def check_size(name: str, value: Any) -> None:
    check_number(name, value, at_least=-LARGEST, at_most=LARGEST)


def seed_from(random_state: Any) -> int:
    """A seed from a seed, a NumPy generator or, by default, NumPy's global one."""
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    if random_state is None:
        # A program that has not imported NumPy has not seeded it.
        if "numpy" not in sys.modules:
            return random.SystemRandom().getrandbits(48)
        random_state = sys.modules["numpy"].random
    if not hasattr(random_state, "bytes"):
        raise TypeError(
            "random_state must be an integer, a numpy.random.Generator or a "
            f"numpy.random.RandomState, but got {random_state!r}."
        )
    return int.from_bytes(random_state.bytes(6), "little")


class _BackwardsCompatibleNumpyRng:
    """A NumPy generator that has the methods' names of both `Generator` and `RandomState`.

    Samplers written for Ray are given one, and FLAML makes its own by this name.
    """

    def __init__(self, generator_or_seed: Any = None) -> None:
        import numpy

        is_seed = isinstance(generator_or_seed, numbers.Integral)
        self._rng = numpy.random.default_rng(generator_or_seed) if is_seed else generator_or_seed

    @property
    def rng(self) -> Any:
        import numpy

        return numpy.random if self._rng is None else self._rng

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.rng, name if hasattr(self.rng, name) else _OTHER_NAME.get(name, name))


class Sampler:
    """A way to draw from a domain. A subclass overrides `sample`."""

    def sample(
        self, domain: Any, config: Any = None, size: int = 1, random_state: Any = None
    ) -> Any:
        """One value of `domain`, or a list of `size` of them."""
        rng = random.Random(seed_from(random_state))
        values = [domain._value(self, rng) for _ in range(size)]
        return values[0] if size == 1 else values

    @property
    def _is_custom(self) -> bool:
        return type(self).sample is not Sampler.sample

    def _draw(self, domain: Any, rng: random.Random) -> Any:
        if not self._is_custom:
            return domain._value(self, rng)
        return self.sample(domain, random_state=_BackwardsCompatibleNumpyRng(rng.getrandbits(32)))


class BaseSampler(Sampler):
    """The sampler of a domain that has no distribution to describe, as `sample_from` has none."""

    def __str__(self) -> str:
        return "Base"


class Uniform(Sampler):
    """All values are equally likely."""

    def __str__(self) -> str:
        return "Uniform"


class LogUniform(Sampler):
    """All orders of magnitude are equally likely. `base` makes no difference to that."""

    def __init__(self, base: object = None) -> None:
        pass

    def __str__(self) -> str:
        return "LogUniform"


class Normal(Sampler):
    """A normal distribution with this mean and standard deviation."""

    def __init__(self, mean: float = 0.0, sd: float = 0.0) -> None:
        check_size("mean", mean)
        check_number("sd", sd, above=0, at_most=LARGEST)
        self.mean, self.sd = mean, sd

    def __str__(self) -> str:
        return "Normal"


class Grid(Sampler):
    """Marks a domain whose values are all tried, and none drawn."""


class Quantized(Sampler):
    """The distribution of `sampler`, in multiples of `q`."""

    def __init__(self, sampler: Sampler, q: float) -> None:
        check_type("sampler", sampler, Sampler)
        check_number("The step q", q, above=0)
        check_number("The step q", q, at_least=1 / LARGEST, at_most=LARGEST)
        self.sampler, self.q = sampler, q

    def get_sampler(self) -> Sampler:
        """The sampler whose values are rounded."""
        return self.sampler
