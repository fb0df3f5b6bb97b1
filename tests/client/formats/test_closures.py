"""A function that travels by value arrives as cloudpickle would bring it."""

import subprocess
import sys
import xml.dom.minidom

import cloudpickle
import pytest

from localray.client.objects import pickling

counter = 0
UNUSED = object()


def dumps(value):
    pickler = pickling.ValuePickler()
    pickler.dump(value)
    return b"".join(pickler.parts[0])


@pytest.fixture(params=[dumps, cloudpickle.dumps], ids=["ours", "cloudpickle"])
def copy_of(request):
    return lambda value: pickling.loads([request.param(value)])


def test_a_function_keeps_its_attributes(copy_of):
    def scale(value: int, factor=2, *, shift=1) -> int:
        """Scales."""
        return value * factor + shift

    scale.__name__, scale.unit = "renamed", "m"
    copy = copy_of(scale)

    assert copy(3) == 7
    for name in ("name", "qualname", "module", "doc", "annotations", "dict"):
        assert getattr(copy, f"__{name}__") == getattr(scale, f"__{name}__")


def test_closures_may_be_recursive_or_not_filled_yet(copy_of):
    def is_even(n):
        return n == 0 or is_odd(n - 1)

    def is_odd(n):
        return later if n < 0 else n != 0 and is_even(n - 1)

    copy = copy_of(is_odd)
    later = None

    assert (copy(7), copy(8)) == (True, False)
    with pytest.raises(NameError, match="later"):
        copy(-1)


def test_functions_share_a_copy_of_the_globals_that_they_use(copy_of):
    def increment():
        global counter
        counter += 1

    increment_copy, read = copy_of((increment, lambda: [counter for _ in "x"]))
    increment_copy()

    assert (read(), counter) == ([1], 0)
    assert "UNUSED" not in read.__globals__
    assert read.__globals__["__package__"] == __package__


def test_a_new_process_imports_the_submodules_that_a_function_reaches():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    function = dumps(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName)

    assert subprocess.check_output([sys.executable, "-c", program], input=function) == b"a\n"
