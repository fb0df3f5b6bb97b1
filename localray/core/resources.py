"""Resource amounts in fixed point, so that ten tasks of 0.1 CPU add up to exactly one."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from localray.core.text import byte_size, check_text

UNIT = 10_000
MAX_AMOUNT = (2**63 - 1) // UNIT  # What the wire can carry.

CPU = "CPU"
GPU = "GPU"
MEMORY = "memory"
STORE_MEMORY = "object_store_memory"

Amounts = tuple[tuple[str, int], ...]  # Sorted by name and free of zeros, so it can be a key.


def to_fixed(amounts: Mapping[str, float]) -> Amounts:
    return tuple(sorted((name, _units(float(n) * UNIT)) for name, n in amounts.items() if n))


def _units(scaled: float) -> int:
    """Down, so that six sixths fit in one, unless all that is missing is a float's error."""
    nearest = round(scaled)
    return nearest if math.isclose(scaled, nearest, rel_tol=1e-7) else int(scaled)


def to_floats(amounts: Iterable[tuple[str, int]]) -> dict[str, float]:
    return {name: amount / UNIT for name, amount in amounts if amount > 0}


def amount_of(name: str, amounts: Amounts) -> int:
    for candidate, amount in amounts:
        if candidate == name:
            return amount
    return 0


def describe(amounts: Iterable[tuple[str, int]]) -> str:
    """For example `{CPU: 0.5, memory: 2 GiB}`."""
    parts = (
        f"{name}: {byte_size(n / UNIT) if name in (MEMORY, STORE_MEMORY) else f'{n / UNIT:g}'}"
        for name, n in amounts
    )
    return "{" + ", ".join(parts) + "}"


def check_amount(name: str, amount: object) -> None:
    """Refuse what cannot be an amount of a resource."""
    if isinstance(amount, bool) or not isinstance(amount, int | float | Real):
        raise TypeError(f"{name} must be a number, but got the {type(amount).__name__} {amount!r}.")
    number: Any = amount  # Compared as it is: not every int or fraction makes a float.
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and cannot be negative, but got {amount}.")
    if number > MAX_AMOUNT:
        raise ValueError(f"{name} cannot exceed {MAX_AMOUNT:,}.")
    if number and float(number) < 1 / UNIT:
        raise ValueError(f"{name} cannot go beyond a precision of {1 / UNIT}, but got {amount}.")


def check_gpus(name: str, amount: Any) -> None:
    check_amount(name, amount)
    if amount > 1 and amount % 1:
        raise ValueError(f"{name} above 1 must be a whole number, but got {amount}.")


def check_custom(name: str, resources: object) -> None:
    """Refuse what cannot be the `resources` of a task, an actor or a node."""
    if not isinstance(resources, dict):
        raise TypeError(f"{name} must be a dict such as {{'disk': 1}}, but got {resources!r}.")
    for key, amount in resources.items():
        if not isinstance(key, str) or not key.isprintable():
            raise TypeError(f"The keys of {name} must be names, but got {key!r}.")
        check_text(f"A key of {name}", key)
        if key in (CPU, GPU):
            raise ValueError(f"Use num_{key.lower()}s instead of the key {key!r} in {name}.")
        check_amount(f"{name}[{key!r}]", amount)
