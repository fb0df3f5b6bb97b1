"""The part of Ray's autoscaler that programs call while they run."""

from collections import Counter
from numbers import Integral
from typing import Any

from localray.autoscaler import requests
from localray.core import labels, resources
from localray.core.text import check_name
from localray.driver.access import running

__all__ = ["request_resources"]


def request_resources(
    num_cpus: int | None = None,
    bundles: list[dict[str, float]] | None = None,
    bundle_label_selectors: list[dict[str, str]] | None = None,
) -> None:
    """Record what the cluster should have room for, in place of the last request.

    `localray status` shows it, so that you know which nodes to add. Nothing scales by itself.
    """
    if not isinstance(num_cpus, Integral | None):
        raise TypeError(f"num_cpus must be an int, but got {num_cpus!r}.")
    bundles = _dicts("bundles", bundles) or []
    selectors = _dicts("bundle_label_selectors", bundle_label_selectors)
    if selectors is not None and len(selectors) != len(bundles):
        raise ValueError(
            f"bundle_label_selectors must have one item for each of the {len(bundles)} bundles, "
            f"but has {len(selectors)}. Give {{}} for a bundle that may go anywhere."
        )
    counts: Counter[tuple[resources.Amounts, tuple[tuple[str, str], ...]]] = Counter()
    counts[resources.to_fixed({resources.CPU: 1}), ()] = int(num_cpus or 0)
    for index, bundle in enumerate(bundles):
        for name, amount in bundle.items():
            check_name(f"A key of bundles[{index}]", name)
            resources.check_amount(f"bundles[{index}][{name!r}]", amount)
        selector = selectors[index] if selectors else {}
        labels.parse_selector(f"bundle_label_selectors[{index}]", selector)
        counts[resources.to_fixed(bundle), tuple(sorted(selector.items()))] += 1
    rows = [
        {"resources": resources.to_floats(amounts), "label_selector": dict(selector), "count": n}
        for (amounts, selector), n in counts.items()
        if amounts and n > 0
    ]
    requests.store(running().control.ask, rows)


def _dicts(name: str, value: Any) -> list[dict[str, Any]] | None:
    if value is None or (isinstance(value, list) and all(isinstance(v, dict) for v in value)):
        return value
    raise TypeError(f"{name} must be a list of dicts, but got {value!r}.")
