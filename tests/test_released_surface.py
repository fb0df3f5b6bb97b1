"""Whatever the first release offered is still there, and is still called in the same way.

If this fails, restore what was lost. The snapshot changes only by gaining a later release's names.
"""

import json
from pathlib import Path

import pytest

from tests.released_surface import describe

SNAPSHOT = Path(describe.__file__).with_name("snapshot.json")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(released, today):
    """Says what a program written for the release would miss."""
    for name, facts in released.items():
        if name not in today:
            yield f"{name} is gone"
            continue
        for key, old in facts.items():
            new = today[name].get(key)
            if key == "parameters" and new is not None:
                yield from (f"{name}: {problem}" for problem in signature_breaks(old, new))
            elif not (set(new) <= set(old) if key == "required" else new == old):
                yield f"{name}: {key} was {old}, and is {new}"


def signature_breaks(old, new):
    old, new = by_name(old), by_name(new)
    for name, (position, kind, default) in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = new[name]
        if new_kind != kind and (new_kind != "POSITIONAL_OR_KEYWORD" or kind in VARIADIC):
            yield f"{name} was {kind}, and is {new_kind}"
        elif kind in (*POSITIONAL, "VAR_POSITIONAL") and new_position != position:
            yield f"{name} has moved"
        if default and new_default != default:
            yield f"the default of {name} was {default[0]}"
    for name, (_, kind, default) in new.items():
        if name not in old and not default and kind not in VARIADIC:
            yield f"{name} is new and required"


def by_name(parameters):
    """A caller never spells the name of `*args` or `**kwargs`, so those go by their kind."""
    return {
        kind if kind in VARIADIC else name: (position, kind, default)
        for position, (name, kind, *default) in enumerate(parameters)
    }


def test_nothing_that_was_released_is_gone_or_changed():
    found = list(breaks(json.loads(SNAPSHOT.read_text()), describe.describe()))

    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda a, b=1, *, c=None, **others: 0, []),
        (lambda a=0, b=1, c=None, d=2, *, e=3, **options: 0, []),
        (lambda a, b=1, **options: 0, ["c is gone"]),
        (lambda a, b=1, *, c=None: 0, ["VAR_KEYWORD is gone"]),
        (lambda a, d=0, b=1, *, c=None, **options: 0, ["b has moved"]),
        (lambda a, b=2, *, c=None, **options: 0, ["the default of b was 1"]),
        (lambda a, b=1, *, c, **options: 0, ["the default of c was None"]),
        (lambda a, b=1, *, c=None, d, **options: 0, ["d is new and required"]),
        (
            lambda a, *, b=1, c=None, **options: 0,
            ["b was POSITIONAL_OR_KEYWORD, and is KEYWORD_ONLY"],
        ),
    ],
)
def test_a_signature_may_only_grow(today, expected):
    released = describe.signature(lambda a, b=1, *, c=None, **options: 0)

    assert list(signature_breaks(released, describe.signature(today))) == expected


def test_a_lost_name_a_changed_flag_and_a_new_requirement_are_reported():
    released = {"f": {}, "--n": {"default": "1"}, "run": {"required": ["a"]}}
    today = {"g": {}, "--n": {"default": "2"}, "run": {"required": ["a", "b"]}}

    assert list(breaks(released, today)) == [
        "f is gone",
        "--n: default was 1, and is 2",
        "run: required was ['a'], and is ['a', 'b']",
    ]
