"""Rules about node labels, in Ray's selector syntax: `a`, `!a`, `in(a,b)` and `!in(a,b)`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from localray.core.ids import NodeID
from localray.core.refusals import TypeOrValueError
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
    with as_value_error():
        return tuple(sorted(_parse(name, key, text) for key, text in selector.items()))


def node_hex(name: str, node_id: str | NodeID) -> str:
    if isinstance(node_id, NodeID):
        return node_id.hex()
    try:
        NodeID.from_hex(node_id)
    except (TypeError, ValueError):
        raise ValueError(
            f"Invalid {name} {node_id!r}. Give a node's hex id, such as nodes()[0]['NodeID']."
        ) from None
    return node_id


def parse_fallbacks(name: str, fallbacks: object) -> tuple[Rules, ...]:
    example = "[{'label_selector': {'zone': 'b'}}]"
    if not isinstance(fallbacks, list):
        raise TypeError(f"{name} must be a list such as {example}, but got {fallbacks!r}.")
    for each in fallbacks:
        if not (isinstance(each, dict) and each.keys() == {"label_selector"}):
            raise ValueError(
                f"Each item of {name} must have the one key 'label_selector', as in {example}, "
                f"but got {each!r}."
            )
    with as_value_error():
        what = f"A label_selector in {name}"
        return tuple(parse_selector(what, each["label_selector"] or {}) for each in fallbacks)


@contextmanager
def as_value_error() -> Iterator[None]:
    """Ray raises ValueError for a label of the wrong type."""
    try:
        yield
    except TypeError as error:
        raise TypeOrValueError(*error.args) from None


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
