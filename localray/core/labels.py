"""Rules about node labels, in Ray's selector syntax: `a`, `!a`, `in(a,b)` and `!in(a,b)`."""

from collections.abc import Mapping
from typing import NamedTuple

from localray.core.text import check_name, check_text

NODE_ID = "ray.io/node-id"
ACCELERATOR_TYPE = "ray.io/accelerator-type"


class Rule(NamedTuple):
    key: str
    values: tuple[str, ...] | None  # None for any value.
    negated: bool = False


Rules = tuple[Rule, ...]


def matches(rules: Rules, labels: Mapping[str, str]) -> bool:
    return all(
        (key in labels and (values is None or labels[key] in values)) != negated
        for key, values, negated in rules
    )


def parse_selector(name: str, selector: object) -> Rules:
    if not isinstance(selector, dict):
        raise TypeError(f"{name} must be a dict such as {{'zone': 'a'}}, but got {selector!r}.")
    return tuple(sorted(_parse(name, key, text) for key, text in selector.items()))


def _parse(name: str, key: str, text: str) -> Rule:
    check_name(f"A key of {name}", key)
    check_text(f"{name}[{key!r}]", text)
    body = text.removeprefix("!")
    is_list = body.lower().startswith("in(") and body.endswith(")")
    values = tuple(value.strip() for value in body[3:-1].split(",")) if is_list else (body,)
    if any(mark in value for value in values for mark in "(),! "):
        raise ValueError(
            f"{name}[{key!r}] is malformed: {text!r}. Write 'a', '!a', 'in(a,b)' or '!in(a,b)'."
        )
    return Rule(key, values, negated=body != text)


def describe(rules: Rules) -> str:
    return ", ".join(
        f"{key}={'!' * negated}{'*' if values is None else '|'.join(values)}"
        for key, values, negated in rules
    )
