"""Since Python 3.14, an annotation may name what exists only for type checkers, without quotes."""

import sys

import pytest

from tests.support import run_driver

PROGRAM = """
import dataclasses, functools, sys, typing
import localray as ray

if typing.TYPE_CHECKING:
    from fractions import Fraction

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

@ray.remote
@logged
def halve(x: Fraction) -> list[Fraction]:
    return x / 2

@dataclasses.dataclass
class Share:
    part: Fraction
    others: list[Fraction] | None = None

class Pair(typing.NamedTuple):
    first: Fraction

class Row(typing.TypedDict):
    first: Fraction

class Plain:
    size: int

@ray.remote
class Tree:
    parent: Tree | None

    def graft(self, other: Tree, share: Share, cut: typing.Nonexistent = None) -> Fraction:
        return share, Pair(1), Row(first=1), typing.get_type_hints(Plain)

def exact(x: int) -> float: ...

ray.init(num_cpus=1, local_mode=LOCAL_MODE)
assert ray.get(halve.remote(3)) == 1.5
expected = Share(1), Pair(1), {"first": 1}, {"size": int}
assert ray.get(Tree.remote().graft.remote(None, Share(1))) == expected
assert ray.get(ray.put(exact)).__annotations__ == {"x": int, "return": float}
copy = ray.cloudpickle.loads(ray.cloudpickle.dumps(halve.__wrapped__))
assert copy.__annotations__ == {"x": "Fraction", "return": "list[Fraction]"}
try:
    Tree.remote().graft.remote()
except TypeError as error:
    print(error)
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
@pytest.mark.parametrize("local_mode", [False, True])
def test_tasks_actors_and_values_may_have_such_annotations(tmp_path, local_mode):
    output, _ = run_driver(tmp_path, PROGRAM.replace("LOCAL_MODE", str(local_mode)))

    assert "missing a required argument: 'other'" in output
