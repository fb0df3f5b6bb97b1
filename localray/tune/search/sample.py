"""Domains: the sets of values that a search draws a parameter from."""

from __future__ import annotations

import itertools
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, Literal

from localray.core import hints
from localray.tune.checks import check_number
from localray.tune.saving import Rebuildable

__all__ = [
    *("Domain", "Categorical", "Float", "Function", "Integer"),
    *("grid_search", "sample_from", "choice", "randn", "qrandn"),
    *("uniform", "quniform", "loguniform", "qloguniform"),
    *("randint", "qrandint", "lograndint", "qlograndint"),
]

_MOST_VALUES = 1_000_000  # Of one choice or grid.
_LARGEST = 1e100  # Well within floats, so that the arithmetic of a draw stays within them too.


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


class Domain(Rebuildable):
    """The values that one parameter may take. A subclass overrides `sample`."""

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        """One value, or a list of `size` of them."""
        rng = random.Random(seed_from(random_state))
        return self._draw(rng) if size == 1 else [self._draw(rng) for _ in range(size)]

    def _draw(self, rng: random.Random) -> Any:
        if type(self).sample is Domain.sample:
            raise NotImplementedError(f"{type(self).__name__} must define sample().")
        return self.sample(random_state=rng.getrandbits(32))

    def cast(self, value: Any) -> Any:
        """The value as this domain's type."""
        return value

    def is_valid(self, value: Any) -> bool:
        """Whether the value is within the bounds, or among the categories."""
        return True

    def is_function(self) -> bool:
        """Whether it comes from `sample_from`."""
        return False

    @property
    def domain_str(self) -> str:
        """The bounds, categories or function, as text."""
        return "(unknown)"

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.domain_str}"


def _check_range(lower: Any, upper: Any, log: bool, q: Any) -> None:
    check_number("The lower bound", lower)
    check_number("The upper bound", upper)
    for bound in (lower, upper):
        if abs(bound) != math.inf:
            _check_size("A bound", bound)
    if lower > upper:
        raise ValueError(f"The range ({lower}, {upper}) is inverted: put the lower bound first.")
    if log and lower <= 0:
        raise ValueError(
            f"A logarithmic range needs a lower bound greater than 0, but got ({lower}, {upper}). "
            "Pass the values themselves, such as 1e-4, and not their exponents."
        )
    if q is not None:
        check_number("The step q", q, above=0)
        check_number("The step q", q, at_least=1 / _LARGEST, at_most=_LARGEST)


def _check_size(name: str, value: Any) -> None:
    check_number(name, value, at_least=-_LARGEST, at_most=_LARGEST)


def _log_uniform(rng: random.Random, lower: float, upper: float) -> float:
    return math.exp(rng.uniform(math.log(lower), math.log(upper)))


class Float(Domain):
    """Real numbers from `lower` to `upper`, in multiples of `q` if that is given."""

    def __init__(
        self,
        lower: float | None,
        upper: float | None,
        *,
        scale: Literal["linear", "log"] = "linear",
        q: float | None = None,
        gaussian: tuple[float, float] | None = None,
    ) -> None:
        self.lower = -math.inf if lower is None else lower
        self.upper = math.inf if upper is None else upper
        self.scale, self.q, self.gaussian = scale, q, gaussian
        _check_range(self.lower, self.upper, scale == "log", q)
        if gaussian is not None:
            _check_size("mean", gaussian[0])
            check_number("sd", gaussian[1], above=0, at_most=_LARGEST)
        for bound in (self.lower, self.upper):
            if q and math.isfinite(bound) and not math.isclose(bound / q, round(bound / q)):
                raise ValueError(f"The bound {bound} is not divisible by the step q={q}.")

    def uniform(self) -> Float:
        """The same range, drawn evenly."""
        return self._bounded("linear")

    def loguniform(self, base: object = None) -> Float:
        """`base` makes no difference to the distribution."""
        return self._bounded("log")

    def normal(self, mean: float = 0.0, sd: float = 1.0) -> Float:
        """A normal distribution, clipped to this range."""
        return Float(self.lower, self.upper, q=self.q, gaussian=(mean, sd))

    def quantized(self, q: float) -> Float:
        """The same, rounded to multiples of `q`."""
        return Float(self.lower, self.upper, scale=self.scale, q=q, gaussian=self.gaussian)

    def _bounded(self, scale: Literal["linear", "log"]) -> Float:
        self._check_bounded()
        return Float(self.lower, self.upper, scale=scale, q=self.q)

    def _check_bounded(self) -> None:
        if not math.isfinite(self.upper - self.lower):
            raise ValueError(f"A uniform range needs finite bounds, but got {self.domain_str}.")

    def _draw(self, rng: random.Random) -> float:
        if self.gaussian is not None:
            value = rng.normalvariate(*self.gaussian)
        else:
            self._check_bounded()
            draw = _log_uniform if self.scale == "log" else random.Random.uniform
            value = draw(rng, self.lower, self.upper)
        return self._snap(value)

    def _snap(self, value: float) -> float:
        if self.q:
            # In decimal, so that three steps of 0.1 are 0.3.
            value = float(round(value / self.q) * Decimal(str(self.q)))
        return float(min(max(value, self.lower), self.upper))

    def cast(self, value: Any) -> float:
        return float(value)

    def is_valid(self, value: float) -> bool:
        return self.lower <= value <= self.upper

    @property
    def domain_str(self) -> str:
        return f"({self.lower}, {self.upper})"


class Integer(Domain):
    """Integers from `lower` up to `upper`, which is itself included only with a step above 1."""

    def __init__(
        self, lower: int, upper: int, *, scale: Literal["linear", "log"] = "linear", q: int = 1
    ) -> None:
        _check_range(lower, upper, scale == "log", q)
        if any(number % 1 for number in (lower, upper, q)) or math.isinf(upper - lower):
            raise ValueError(
                f"An integer range needs whole numbers, but got ({lower}, {upper}) with step {q}. "
                "For real numbers, use uniform() or quniform()."
            )
        self.lower, self.upper, self.scale, self.q = int(lower), int(upper), scale, int(q)
        self.first = -(-self.lower // self.q) * self.q
        self.last = self.upper - 1 if self.q == 1 else self.upper // self.q * self.q
        if self.first > self.last:
            why = "the upper bound is excluded" if q == 1 else f"it has no multiple of {q}"
            raise ValueError(f"The integer range ({lower}, {upper}) is empty: {why}.")

    def uniform(self) -> Integer:
        """The same range, drawn evenly."""
        return Integer(self.lower, self.upper, q=self.q)

    def loguniform(self, base: object = None) -> Integer:
        """`base` makes no difference to the distribution."""
        return Integer(self.lower, self.upper, scale="log", q=self.q)

    def quantized(self, q: int) -> Integer:
        """The same, in multiples of `q`."""
        return Integer(self.lower, self.upper, scale=self.scale, q=q)

    def _draw(self, rng: random.Random) -> int:
        if self.scale == "linear":
            return rng.randrange(self.first, self.last + 1, self.q)
        return self._snap(_log_uniform(rng, self.first, self.last + self.q))

    def _snap(self, value: float) -> int:
        return min(max(int(value) // self.q * self.q, self.first), self.last)

    def cast(self, value: Any) -> int:
        return int(value)

    def is_valid(self, value: float) -> bool:
        return self.lower <= value <= self.upper

    @property
    def domain_str(self) -> str:
        return f"({self.lower}, {self.upper})"


class Categorical(Domain):
    """One of `categories`, which may be any objects, other domains included."""

    def __init__(self, categories: Iterable[Any]) -> None:
        self.categories = _listed("choice", categories)
        self._arguments = (self.categories,), {}

    def uniform(self) -> Categorical:
        """This domain, whose categories are equally likely already."""
        return self

    def grid(self) -> dict[str, list[Any]]:
        """A `grid_search` of the categories."""
        return grid_search(self.categories)

    def _draw(self, rng: random.Random) -> Any:
        return rng.choice(self.categories)

    def is_valid(self, value: Any) -> bool:
        return value in self.categories

    def __len__(self) -> int:
        return len(self.categories)

    def __getitem__(self, index: int) -> Any:
        return self.categories[index]

    @property
    def domain_str(self) -> str:
        return str(self.categories)


class Function(Domain):
    """Whatever `func` returns, given the rest of the config or no argument."""

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise TypeError(f"sample_from() needs a function, but got {func!r}.")
        self.func = func
        self._takes_config = _accepts_an_argument(func)

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        if size == 1:
            return self.func(config) if self._takes_config else self.func()
        return [self.sample(config) for _ in range(size)]

    def is_function(self) -> bool:
        return True

    @property
    def domain_str(self) -> str:
        return f"({getattr(self.func, '__qualname__', self.func)})"


def _accepts_an_argument(func: Callable[..., Any]) -> bool:
    try:
        hints.signature(func).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _listed(name: str, values: Iterable[Any]) -> list[Any]:
    if not isinstance(values, Iterable | Categorical) or isinstance(values, str | Mapping):
        raise TypeError(f"{name}() needs a list of values, but got {values!r}.")
    listed = list(itertools.islice(values, _MOST_VALUES + 1))
    if len(listed) > _MOST_VALUES:
        raise ValueError(
            f"{name}() takes up to {_MOST_VALUES:,} values. For a wide range, use randint()."
        )
    if not listed:
        raise ValueError(f"{name}() needs at least one value, but got none.")
    return listed


def grid_search(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Try every value, with every value of the other grids, `num_samples` times over."""
    return {"grid_search": _listed("grid_search", values)}


def sample_from(func: Callable[..., Any]) -> Function:
    """Compute a value, possibly from other ones: `sample_from(lambda config: config["a"] * 2)`."""
    return Function(func)


def choice(categories: Iterable[Any]) -> Categorical:
    """Draw one of the categories."""
    return Categorical(categories)


def uniform(lower: float, upper: float) -> Float:
    """Draw a real number between the bounds."""
    return Float(lower, upper).uniform()


def quniform(lower: float, upper: float, q: float) -> Float:
    """Draw a multiple of `q` between the bounds, both included."""
    return uniform(lower, upper).quantized(q)


def loguniform(lower: float, upper: float, base: object = None) -> Float:
    """Draw a real number between the bounds, each order of magnitude being equally likely."""
    return Float(lower, upper).loguniform()


def qloguniform(lower: float, upper: float, q: float, base: object = None) -> Float:
    """`loguniform`, rounded to a multiple of `q`."""
    return loguniform(lower, upper).quantized(q)


def randint(lower: int, upper: int) -> Integer:
    """Draw an integer from `lower` up to but excluding `upper`."""
    return Integer(lower, upper)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """Draw a multiple of `q` between the bounds. `upper` is included unless `q` is 1."""
    return Integer(lower, upper, q=q)


def lograndint(lower: int, upper: int, base: object = None) -> Integer:
    """`randint`, each order of magnitude being equally likely."""
    return Integer(lower, upper, scale="log")


def qlograndint(lower: int, upper: int, q: int, base: object = None) -> Integer:
    """`qrandint`, each order of magnitude being equally likely."""
    return Integer(lower, upper, scale="log", q=q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Float:
    """Draw from a normal distribution."""
    return Float(None, None).normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Float:
    """`randn`, rounded to a multiple of `q`."""
    return randn(mean, sd).quantized(q)
