"""`ray.tune.impl.placeholder`."""

from typing import Any

from localray.tune.placeholders import Placeholders


def create_resolvers_map() -> Placeholders:
    return Placeholders()


def inject_placeholders(config: Any, resolvers: Placeholders) -> Any:
    return resolvers.collect(config, functions=True)
