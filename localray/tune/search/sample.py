"""Domains: the sets of values that a search draws a parameter from.

A restored experiment goes on with the sequence that it began, so what a domain draws from a given
generator is part of the stored format.
"""

# Annotations are evaluated here, because FLAML checks values against those of `is_valid`.

import copy
import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal

from localray.core import hints
from localray.training.checks import check_number, check_type
from localray.tune.saving import Rebuildable
from localray.tune.search.samplers import (
    BaseSampler,
    Grid,
    LogUniform,
    Normal,
    Quantized,
    Sampler,
    Uniform,
    check_size,
)
from localray.tune.search.samplers import (
    _BackwardsCompatibleNumpyRng as _BackwardsCompatibleNumpyRng,
)

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = [
    *("Domain", "Categorical", "Float", "Function", "Integer"),
    *("Sampler", "BaseSampler", "Grid", "LogUniform", "Normal", "Quantized", "Uniform"),
    *("grid_search", "sample_from", "choice", "randn", "qrandn"),
    *("uniform", "quniform", "loguniform", "qloguniform"),
    *("randint", "qrandint", "lograndint", "qlograndint"),
]

_MOST_VALUES = 1_000_000  # Of one choice or grid.
_DESCRIBED = (Uniform, LogUniform, Normal)  # What the arguments of a range can say.


class Domain(Rebuildable):
    """The values that one parameter may take. A subclass overrides `sample`, or has a sampler."""

    sampler: Any = None
    default_sampler_cls: Any = None
    _has_chosen_sampler = False

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        """One value, or a list of `size` of them."""
        return self.get_sampler().sample(self, config, size, random_state)

    def get_sampler(self) -> Any:
        """Its sampler, which says how the values are distributed."""
        if self.sampler is None and self.default_sampler_cls is None:
            raise NotImplementedError(f"{type(self).__name__} must define sample().")
        return self.sampler or self.default_sampler_cls()

    def set_sampler(self, sampler: Sampler, allow_override: bool = False) -> None:
        """Draw with this sampler. Replacing one that was chosen before takes `allow_override`."""
        check_type("sampler", sampler, Sampler)
        if self._has_chosen_sampler and not allow_override:
            raise ValueError(
                f"You can only choose one sampler for a domain, and {self!r} has one. "
                "To replace it, pass allow_override=True."
            )
        self.sampler, self._has_chosen_sampler = sampler, True

    def _draw(self, rng: random.Random) -> Any:
        if type(self).sample is not Domain.sample:
            return self.sample(random_state=rng.getrandbits(32))
        return self.get_sampler()._draw(self, rng)

    def _value(self, sampler: Sampler, rng: random.Random) -> Any:
        """A value from the distribution that one of Tune's own samplers describes."""
        raise ValueError(f"{type(sampler).__name__} cannot draw a value from {self!r}.")

    def _with(self, sampler: Sampler) -> "Self":
        changed = copy.copy(self)
        changed.set_sampler(sampler, allow_override=True)
        return changed

    def _head_start(self) -> Any:
        return None if self.sampler is None or type(self.sampler) is Uniform else self.sampler

    def _take_head_start(self, data: Any) -> None:
        self.set_sampler(data, allow_override=True)

    def cast(self, value: Any) -> Any:
        """The value as this domain's type."""
        return value

    def is_valid(self, value: Any) -> bool:
        """Whether the value is within the bounds, or among the categories."""
        return True

    def is_grid(self) -> bool:
        """Whether a search tries all of its values."""
        return isinstance(self.sampler, Grid)

    def is_function(self) -> bool:
        """Whether it comes from `sample_from`."""
        return False

    @property
    def domain_str(self) -> str:
        """The bounds, categories or function, as text."""
        return "(unknown)"

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.domain_str}"


class _Range(Domain):
    """The numbers between two bounds."""

    default_sampler_cls = _Uniform = Uniform  # Searchers written for Ray use the nested names.
    _LogUniform = LogUniform
    _NO_STEP: Any = None

    lower: Any
    upper: Any

    def _describe(self, scale: str, q: Any, gaussian: tuple[float, float] | None = None) -> None:
        shape = Normal(*gaussian) if gaussian else LogUniform() if scale == "log" else Uniform()
        self.sampler = shape if q == self._NO_STEP else Quantized(shape, q)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "sampler" not in state:  # Stored pickles may have the constructor's arguments instead.
            self._describe(state["scale"], state["q"], state.get("gaussian"))

    @property
    def _shape(self) -> Any:
        return _unstepped(self.sampler)

    @property
    def scale(self) -> Literal["linear", "log"]:
        """Whether the values or their logarithms are drawn evenly."""
        return "log" if isinstance(self._shape, LogUniform) else "linear"

    @property
    def q(self) -> Any:
        """The step between two values."""
        return self.sampler.q if isinstance(self.sampler, Quantized) else self._NO_STEP

    @property
    def _is_described(self) -> bool:
        """Whether the constructor's arguments can say all about its sampler."""
        is_known = type(self._shape) in _DESCRIBED
        return is_known and type(self.sampler) in (*_DESCRIBED, Quantized)

    def set_sampler(self, sampler: Sampler, allow_override: bool = False) -> None:
        check_type("sampler", sampler, Sampler)
        self._check(sampler)
        super().set_sampler(sampler, allow_override)
        self._arguments = (self.lower, self.upper), self._keywords()

    def _keywords(self) -> dict[str, Any]:
        return {"scale": self.scale, "q": self.q}

    def _head_start(self) -> Any:
        return None if self._is_described else self.sampler

    def _check(self, sampler: Sampler) -> None:
        lower, upper = self.lower, self.upper
        check_number("The lower bound", lower)
        check_number("The upper bound", upper)
        for bound in (lower, upper):
            if abs(bound) != math.inf:
                check_size("A bound", bound)
        if lower > upper:
            raise ValueError(f"The range {self.domain_str} is inverted: put the lower bound first.")
        if isinstance(_unstepped(sampler), LogUniform) and lower <= 0:
            raise ValueError(
                "A logarithmic range needs a lower bound greater than 0, but got "
                f"{self.domain_str}. Pass the values themselves, such as 1e-4, and not their "
                "exponents."
            )

    def _check_bounded(self) -> None:
        if not math.isfinite(self.upper - self.lower):
            raise ValueError(f"A uniform range needs finite bounds, but got {self.domain_str}.")

    def _shaped(self, shape: Sampler) -> "Self":
        is_stepped = isinstance(self.sampler, Quantized)
        return self._with(Quantized(shape, self.q) if is_stepped else shape)

    def uniform(self) -> "Self":
        """The same range, drawn evenly."""
        self._check_bounded()
        return self._shaped(Uniform())

    def loguniform(self, base: object = None) -> "Self":
        """The same range, in which all orders of magnitude are equally likely, for any `base`."""
        self._check_bounded()
        return self._shaped(LogUniform())

    def quantized(self, q: float) -> "Self":
        """The same, in multiples of `q`."""
        return self._with(Quantized(self._shape, q))

    def is_valid(self, value: float) -> bool:
        return bool(self.lower <= value <= self.upper)

    @property
    def domain_str(self) -> str:
        return f"({self.lower}, {self.upper})"


def _unstepped(sampler: Sampler) -> Sampler:
    return sampler.sampler if isinstance(sampler, Quantized) else sampler


def _log_uniform(rng: random.Random, lower: float, upper: float) -> float:
    return math.exp(rng.uniform(math.log(lower), math.log(upper)))


class Float(_Range):
    """Real numbers from `lower` to `upper`, in multiples of `q` if that is given."""

    _Normal = Normal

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
        self._describe(scale, q, gaussian)
        self._check(self.sampler)

    @property
    def gaussian(self) -> tuple[float, float] | None:
        """The mean and the standard deviation, if the distribution is normal."""
        shape = self._shape
        return (shape.mean, shape.sd) if isinstance(shape, Normal) else None

    def normal(self, mean: float = 0.0, sd: float = 1.0) -> "Float":
        """A normal distribution, clipped to this range."""
        return self._shaped(Normal(mean, sd))

    def _keywords(self) -> dict[str, Any]:
        return {**super()._keywords(), "gaussian": self.gaussian}

    def _check(self, sampler: Sampler) -> None:
        super()._check(sampler)
        q = sampler.q if isinstance(sampler, Quantized) else None
        for bound in (self.lower, self.upper):
            if q and math.isfinite(bound) and not math.isclose(bound / q, round(bound / q)):
                raise ValueError(f"The bound {bound} is not divisible by the step q={q}.")

    def _value(self, sampler: Sampler, rng: random.Random) -> Any:
        match sampler:
            case Quantized():
                return self._rounded(sampler.sampler._draw(self, rng), sampler.q)
            case Normal():
                return self._rounded(rng.normalvariate(sampler.mean, sampler.sd), None)
            case Uniform() | LogUniform():
                self._check_bounded()
                draw = _log_uniform if isinstance(sampler, LogUniform) else random.Random.uniform
                return self._rounded(draw(rng, self.lower, self.upper), None)
        return super()._value(sampler, rng)

    def _rounded(self, value: float, q: float | None) -> float:
        if q:
            # In decimal, so that three steps of 0.1 are 0.3.
            value = float(round(value / q) * Decimal(str(q)))
        return float(min(max(value, self.lower), self.upper))

    def _snap(self, value: float) -> float:
        """The value of this domain that stands for any number."""
        return self._rounded(value, self.q)

    def cast(self, value: Any) -> float:
        return float(value)


class Integer(_Range):
    """Integers from `lower` up to `upper`, which is itself included only with a step above 1."""

    _NO_STEP = 1

    def __init__(
        self, lower: int, upper: int, *, scale: Literal["linear", "log"] = "linear", q: int = 1
    ) -> None:
        self.lower, self.upper = lower, upper
        self._describe(scale, q)
        self._check(self.sampler)
        self.lower, self.upper = int(lower), int(upper)

    @property
    def first(self) -> int:
        """The smallest value."""
        return self._values(self.sampler)[0]

    @property
    def last(self) -> int:
        """The largest value."""
        return self._values(self.sampler)[-1]

    def _values(self, sampler: Sampler) -> range:
        lower, upper = int(self.lower), int(self.upper)
        q = int(sampler.q) if isinstance(sampler, Quantized) else 1
        return range(-(-lower // q) * q, upper if q == 1 else upper + 1, q)

    def _check(self, sampler: Sampler) -> None:
        super()._check(sampler)
        q = sampler.q if isinstance(sampler, Quantized) else 1
        if any(n % 1 for n in (self.lower, self.upper, q)) or math.isinf(self.upper - self.lower):
            raise ValueError(
                f"An integer range needs whole numbers, but got {self.domain_str} with step {q}. "
                "For real numbers, use uniform() or quniform()."
            )
        if not self._values(sampler):
            why = "the upper bound is excluded" if q == 1 else f"it has no multiple of {q}"
            raise ValueError(f"The integer range {self.domain_str} is empty: {why}.")

    def _value(self, sampler: Sampler, rng: random.Random) -> Any:
        values, shape = self._values(sampler), _unstepped(sampler)
        if shape is not sampler and shape._is_custom:
            return _at_or_below(shape._draw(self, rng), values)
        if isinstance(shape, LogUniform):
            return _at_or_below(_log_uniform(rng, values[0], values[-1] + values.step), values)
        if isinstance(shape, Uniform):
            return rng.randrange(values.start, values.stop, values.step)
        return super()._value(sampler, rng)

    def _snap(self, value: float) -> int:
        """The value of this domain that stands for any number."""
        return _at_or_below(value, self._values(self.sampler))

    def cast(self, value: Any) -> int:
        return int(value)

    def is_valid(self, value: int) -> bool:  # type: ignore[override]
        return super().is_valid(value)


def _at_or_below(value: float, values: range) -> int:
    return min(max(math.floor(value) // values.step * values.step, values[0]), values[-1])


class Categorical(Domain):
    """One of `categories`, which may be any objects, other domains included."""

    default_sampler_cls = _Uniform = Uniform
    sampler = Uniform()

    def __init__(self, categories: Iterable[Any]) -> None:
        self.categories = _listed("choice", categories)
        self._arguments = (self.categories,), {}

    def uniform(self) -> "Categorical":
        """The same categories, all equally likely."""
        return self._with(Uniform())

    def grid(self) -> "Categorical":
        """The same categories, all of which a search tries, as it does those of `grid_search`."""
        return self._with(Grid())

    def _with_categories(self, categories: list[Any]) -> "Categorical":
        return Categorical(categories)._with(self.sampler)

    def _value(self, sampler: Sampler, rng: random.Random) -> Any:
        if isinstance(sampler, Uniform):
            return rng.choice(self.categories)
        return super()._value(sampler, rng)

    def is_valid(self, value: Any) -> bool:
        return value in self.categories

    def __len__(self) -> int:
        return len(self.categories)

    def __getitem__(self, index: Any) -> Any:
        if self.is_grid() and index == "grid_search":  # It is read as `grid_search()` is.
            return self.categories
        return self.categories[index]

    @property
    def domain_str(self) -> str:
        return str(self.categories)


class Function(Domain):
    """Whatever `func` returns, given the rest of the config or no argument."""

    default_sampler_cls = BaseSampler

    def __init__(self, func: Callable[..., Any]) -> None:
        if not callable(func):
            raise TypeError(f"sample_from() needs a function, but got {func!r}.")
        self.func = func
        self._takes_config = _takes_config(func)

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        if size == 1:
            return self.func(config) if self._takes_config else self.func()
        return [self.sample(config) for _ in range(size)]

    def _value(self, sampler: Sampler, rng: random.Random) -> Any:
        return self.sample()

    def is_function(self) -> bool:
        return True

    @property
    def domain_str(self) -> str:
        return f"({getattr(self.func, '__qualname__', self.func)})"


def _takes_config(func: Callable[..., Any]) -> bool:
    try:
        signature = hints.signature(func)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return False
    for arguments in ((None,), ()):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return bool(arguments)
    raise ValueError(
        f"sample_from() needs a function of the config or of nothing, but got one of {signature}."
    )


def _listed(name: str, values: Iterable[Any]) -> list[Any]:
    if not isinstance(values, Iterable | Categorical):
        raise TypeError(f"{name}() needs a list of values, but got {values!r}.")
    if isinstance(values, str):
        warnings.warn(
            f"{name}({values!r}) takes each letter as a value. For one value, pass a list.",
            stacklevel=3,
        )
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
    return Categorical(categories).uniform()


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
    return Integer(lower, upper).uniform()


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """Draw a multiple of `q` between the bounds. `upper` is included unless `q` is 1."""
    return Integer(lower, upper, q=q).quantized(q)


def lograndint(lower: int, upper: int, base: object = None) -> Integer:
    """`randint`, each order of magnitude being equally likely."""
    return Integer(lower, upper).loguniform()


def qlograndint(lower: int, upper: int, q: int, base: object = None) -> Integer:
    """`qrandint`, each order of magnitude being equally likely."""
    return Integer(lower, upper, scale="log", q=q).quantized(q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Float:
    """Draw from a normal distribution."""
    return Float(None, None).normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Float:
    """`randn`, rounded to a multiple of `q`."""
    return randn(mean, sd).quantized(q)
