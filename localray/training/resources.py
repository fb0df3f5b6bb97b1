"""What a trial needs of the cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import localray

_ALIASES = {"cpu": "CPU", "gpu": "GPU"}
_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


class _BadOptionError(TypeError, RuntimeError):
    """Ray raises the second of these classes."""


class PlacementGroupFactory:
    """The bundles of a trial. It runs in the first; the rest are for the tasks that it starts.

    Further arguments are those of `placement_group`, such as `bundle_label_selector`.
    """

    _options: Mapping[str, Any] = {}  # Stored pickles may lack it.

    def __init__(
        self,
        bundles: Sequence[Mapping[str, float]],
        strategy: str = "PACK",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not isinstance(bundles, list | tuple) or not bundles:
            raise ValueError(
                f"bundles must be a list of dicts, such as [{{'CPU': 1}}], but got {bundles!r}."
            )
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, but got {strategy!r}.")
        self._bundles = [_checked(bundle) for bundle in bundles]
        self.strategy = strategy
        if args or kwargs:
            self._options = _by_name(args, kwargs)

    def to_placement_group(self) -> Any:
        """Ask for a placement group of these bundles."""
        return localray.util.placement_group(self.bundles, self.strategy, **self._options)

    __call__ = to_placement_group

    @property
    def head_bundle(self) -> dict[str, float]:
        """The first bundle, in which the trial itself runs."""
        return dict(self._bundles[0])

    @property
    def head_bundle_is_empty(self) -> bool:
        """Whether the trial's own process reserves nothing."""
        return not self._bundles[0]

    @property
    def head_cpus(self) -> float:
        """The CPUs of the first bundle."""
        return self._bundles[0].get("CPU", 0.0)

    @property
    def bundles(self) -> list[dict[str, float]]:
        """Those that reserve something."""
        return [dict(bundle) for bundle in self._bundles if bundle]

    @property
    def required_resources(self) -> dict[str, float]:
        """The sum of all bundles."""
        total: Counter[str] = Counter()
        for bundle in self._bundles:
            total.update(bundle)
        return dict(total)

    def to_json(self) -> dict[str, Any]:
        """The constructor's arguments, as a dict."""
        return {"bundles": self._bundles, "strategy": self.strategy, **self._options}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroupFactory) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash((self.strategy, *(frozenset(bundle.items()) for bundle in self._bundles)))

    def __repr__(self) -> str:
        return f"PlacementGroupFactory({self._bundles}, strategy={self.strategy!r})"


def as_factory(resources: Any) -> PlacementGroupFactory:
    """Accepts a factory, or a dict such as `{"cpu": 2, "gpu": 0.5}` for a single bundle."""
    if isinstance(resources, PlacementGroupFactory):
        return resources
    if not isinstance(resources, Mapping):
        raise ValueError(
            "The resources of a trial must be a dict, such as {'cpu': 2}, or a "
            f"PlacementGroupFactory, but got {resources!r}."
        )
    bundle: dict[Any, Any] = {_ALIASES.get(key, key): n for key, n in resources.items()}
    if isinstance(bundle.get("accelerator_type"), str | None):
        bundle.pop("accelerator_type", None)  # Ray ignores it here.
    bundle.update(bundle.pop("custom_resources", None) or {})
    return PlacementGroupFactory([bundle or {"CPU": 1}])


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    import inspect

    try:
        call = inspect.signature(localray.util.placement_group).bind([], "", *args, **kwargs)
    except TypeError as error:
        raise _BadOptionError(f"These are no arguments of placement_group(): {error}.") from None
    return dict(list(call.arguments.items())[2:])


def _checked(bundle: Any) -> dict[str, float]:
    if not isinstance(bundle, Mapping):
        raise ValueError(f"A bundle must be a dict, such as {{'CPU': 1}}, but got {bundle!r}.")
    for name, amount in bundle.items():
        if not (isinstance(amount, Real) and 0 <= float(amount) < float("inf")):
            raise ValueError(f"The amount of {name!r} must be a number >= 0, but got {amount!r}.")
    return {name: float(amount) for name, amount in bundle.items() if amount}
