"""What `functools` and `typing` make of a script's definitions reaches workers."""

import sys
import textwrap

import pytest

from tests.support import run_driver

DEFINITIONS = """
import functools, typing

Seat = typing.NewType("Seat", int)
P = typing.ParamSpec("P")

@functools.cache
def fibonacci(n):
    "Recursive, so that it refers to its own cache."
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@functools.singledispatch
def depth(value):
    return 0

@depth.register
def _(value: list):
    return 1 + max(map(depth, value))

def logged(function: typing.Callable[P, int]):
    def wrapper(*args: P.args, **kwargs: P.kwargs):
        return function(*args, **kwargs)
    return wrapper

class labelled(functools.cached_property):
    def __init__(self, function, label):
        super().__init__(function)
        self.label = label

class Hall:
    made = 0
    wing = labelled(lambda self: "west", "Wing")

    @functools.cached_property
    def seats(self):
        self.made += 1
        return Seat(fibonacci(10))

    @functools.lru_cache(maxsize=2, typed=True)
    def row(self, n):
        return n

    @staticmethod
    @functools.cache
    def price(n):
        return 2 * n

    @functools.singledispatchmethod
    def kind(self, value):
        return "other"

    @kind.register
    def _(self, value: int):
        return "int"

    def facts(self):
        cache = type(self).row.cache_parameters()
        return self.seats, self.seats, self.made, self.wing, type(self).wing.label, cache

def use():
    hall = Hall()
    return fibonacci(30), depth([[1]]), logged(abs)(-1), hall.kind(1), hall.price(2), hall.facts()
"""
PROGRAM = """
import localray as ray

ray.init("local", num_cpus=1)
expected = use()  # This also fills every cache.
assert ray.get(ray.remote(lambda: use()).remote()) == expected

apply = ray.remote(lambda function, value: (function.__name__, function(value)))
assert ray.get(apply.remote(fibonacci, 9)) == ("fibonacci", 34)
assert ray.get(apply.remote(depth, [1])) == ("depth", 1)
assert ray.get(apply.remote(functools.cache(lambda n: -n), 1)) == ("<lambda>", -1)
assert ray.get(ray.remote(fibonacci).remote(9)) == 34
assert ray.get(ray.remote(lambda hall: hall.facts()).remote(Hall())) == expected[-1]
assert ray.cloudpickle.loads(ray.cloudpickle.dumps(fibonacci)).__doc__ == fibonacci.__doc__

hall = ray.remote(Hall).remote()
calls = [hall.row.remote(3), hall.price.remote(4), hall.kind.remote(5), hall.kind.remote("")]
assert ray.get(calls) == [3, 8, "int", "other"]
"""
LOADING = """
import functools, importlib.util, sys

spec = importlib.util.spec_from_file_location("hall", "elsewhere/hall.py")
sys.modules["hall"] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
from hall import *
"""


@pytest.mark.parametrize("local_mode", ["0", "1"])
def test_those_of_the_script(tmp_path, local_mode):
    run_driver(tmp_path, DEFINITIONS + PROGRAM, env={"LOCALRAY_LOCAL_MODE": local_mode})


def test_those_of_a_module_that_workers_cannot_import(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/hall.py").write_text(DEFINITIONS)

    run_driver(tmp_path, LOADING + PROGRAM)


def test_those_of_an_importable_module_stay_the_modules_own(tmp_path):
    (tmp_path / "hall.py").write_text(DEFINITIONS)
    check = (
        "assert ray.get(ray.remote(lambda *f: f).remote(fibonacci, depth)) == (fibonacci, depth)"
    )

    run_driver(tmp_path, f"from hall import *\n{PROGRAM}{check}")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="The type statement needs Python 3.12.")
def test_type_aliases(tmp_path):
    source = """
        import localray as ray

        type Row[T] = list[T]
        type Tree = list[Tree] | int

        @ray.remote
        def describe(row: Row[int], tree: Tree):
            return str(Row.__value__), Tree.__name__

        assert ray.get(describe.remote([], 1)) == ("list[T]", "Tree")
    """
    run_driver(tmp_path, textwrap.dedent(source))
