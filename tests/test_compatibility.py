"""The pages that are made from the code are current, and the names in them are Ray's."""

import itertools
import json

import pytest

from compatibility import pages, reference, survey, table
from compatibility.libraries import LIBRARIES

RAYS = json.loads((table.HERE / "ray-names.json").read_text())


@pytest.mark.parametrize("name", pages.PAGES)
def test_a_page_is_current(name):
    is_current = (pages.DOCS / name).read_text(encoding="utf-8") == pages.PAGES[name]()

    assert is_current, "Run: python3 dev.py --with test -m compatibility.pages"


def test_every_public_function_and_class_has_a_docstring():
    bare = [
        f"{module}.{name}"
        for module, values in reference.contents().items()
        for name, value in values.items()
        if survey.is_ours(value) and not reference.docstring(value)
    ]

    assert not bare


def test_every_program_was_tried_on_both_engines_and_each_failure_is_explained():
    tried = json.loads((table.HERE / "tried.json").read_text())
    programs = (table.HERE / "programs").glob("with_*.py")

    assert {path.stem.removeprefix("with_") for path in programs} == set(tried) == set(LIBRARIES)
    for name, run in tried.items():
        assert all([run["ray"], run["localray"]]) or LIBRARIES[name].remark


def shared_signatures():
    for path, ours in survey.survey("localray").items():
        if ours and RAYS.get(path) and not survey.is_made_by_the_runtime(path.split(".")[-1]):
            yield path, ours, RAYS[path]


def defaults(parameters):
    """Those that are plain values, and not marks of an argument that Ray has retired."""
    pairs = (parameter.split("=", 1) for parameter in parameters if "=" in parameter)
    return {name: value for name, value in pairs if value not in ("...", "'DEPRECATED'")}


def positional(parameters):
    names = [parameter.partition("=")[0] for parameter in parameters]
    return list(itertools.takewhile(lambda name: name[0] not in "*_", names))


def test_a_parameter_has_the_default_that_it_has_in_ray():
    differing = [
        (path, name)
        for path, ours, rays in shared_signatures()
        for name, value in defaults(rays).items()
        if defaults(ours).get(name, value) != value or name in ours
    ]

    assert differing == [
        ("ray.data.DataContext", "target_max_block_size"),  # Smaller blocks bound memory better.
        ("ray.init", "local_mode"),  # None leaves the choice to the pytest option.
    ]


def test_arguments_go_in_the_order_that_they_do_in_ray():
    differing = [
        path
        for path, ours, rays in shared_signatures()
        if any(a != b for a, b in zip(positional(ours), positional(rays), strict=False))
    ]

    assert differing == [
        "ray.exceptions.ObjectReconstructionFailedError",  # Only the runtime makes one.
        "ray.train.RunConfig",  # It is Tune's, with Tune's order.
        "ray.util.multiprocessing.Pool:starmap_async",  # Takes Ray's form and the standard one.
    ]
