"""`import localray` as a name for Ray, of which these tests have an outline.

differential/check_handoff.py has those that need the real one.
"""

import importlib
import inspect
import os
import re
import sys
import textwrap

import pytest

from localray.compat import handoff
from localray.core import additions
from tests.compat.test_alias import PACKAGE, RUN, run, write
from tests.differential import table

PYTHON = (sys.executable, "-c")


@pytest.fixture(autouse=True)
def installed_ray(tmp_path, monkeypatch):
    ray = tmp_path / "site/ray"
    write(ray / "__init__.py", "import ray._raylet, ray.util\nWORKER_MODE = 1")
    write(ray / "util/__init__.py", "from ray.util.placement_group import placement_group")
    write(ray / "util/placement_group.py", "def placement_group(): ...")
    write(ray / "tune/__init__.py", "from ray.tune.run import run")
    write(ray / "tune/run.py", "print('executed')\ndef run(): ...")
    write(ray / "_private/__init__.py")
    write(ray / "_private/worker.py", "class global_worker:\n    mode = 1")
    for module in ("_raylet", "serve", "core"):
        write(ray / f"{module}.py")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ray.parent), str(PACKAGE.parent)]))
    monkeypatch.setenv("LOCALRAY_ENGINE", "ray")
    monkeypatch.chdir(tmp_path)


def output(source, *launcher):
    result = run(*launcher, *PYTHON, textwrap.dedent(source))
    assert not result.stderr
    return result.stdout


def error(source):
    return run(*PYTHON, source, status=1).stderr.splitlines()[-1]


def test_both_names_give_the_modules_of_ray_executed_once():
    source = """
        import sys
        import localray, localray.serve, localray.tune.run, localray.util.placement_group
        import ray.core

        for name in ("ray", "ray.serve", "ray.tune", "ray.tune.run", "ray.util"):
            assert sys.modules["local" + name] is sys.modules[name]
            assert sys.modules[name].__spec__.name == name
        print(callable(ray.tune.run), callable(ray.util.placement_group), ray.core.__name__)
    """
    assert output(source) == "executed\nTrue True ray.core\n"


def test_what_localray_loads_on_first_use_needs_no_import():
    source = "import localray as ray; print(ray.tune.__name__, ray.testing.__name__)"
    assert output(source) == "executed\nray.tune localray.testing\n"


def test_the_runtime_of_localray_is_not_loaded():
    source = "import sys, localray.util; print({'localray.protocol', 'msgspec'} & set(sys.modules))"
    assert output(source) == "set()\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import localray; localray.util.renew_workers()", "NotImplementedError: Ray lacks util."),
        ("from localray.cluster import drain_nodes", "ModuleNotFoundError: Ray lacks localray."),
        ("import localray; localray.cluster", "AttributeError: Ray lacks localray.cluster"),
        ("import localray.absent", "ModuleNotFoundError: No module named 'localray.absent'"),
        ("import localray; localray.absent", "AttributeError: module 'ray' has no attribute"),
    ],
)
def test_what_ray_lacks_says_so(source, expected):
    assert error(source).startswith(expected)


def test_each_addition_of_localray_testing_is_refused_or_works():
    from localray import testing
    from localray.testing.on_ray import absent

    refused = {name for name in testing.__all__ if f"testing.{name}" in additions.LOCAL_ONLY}

    assert set(testing.__all__) - refused == {"Gate", "PortabilityWarning", "wait_until"}
    for name in refused:
        with pytest.raises(NotImplementedError, match=f"Ray lacks testing.{name}"):
            getattr(absent, name)()


@pytest.mark.parametrize(("addition", "module"), additions.PORTABLE.items())
def test_a_portable_addition_imports_nothing_that_ray_lacks(addition, module):
    package, name = f"localray.{addition}".rsplit(".", 1)
    thing = getattr(importlib.import_module(package), name)
    imported = re.findall(
        r"(?:from|import) (localray\.\S+)", inspect.getsource(inspect.getmodule(thing))
    )

    assert thing.__module__ == module
    assert [name for name in imported if not handoff._is_own(name)] == []


@pytest.mark.parametrize(
    "statement", ["from localray.util import engine", "import localray.util.engine as engine"]
)
def test_the_portable_additions_get_their_functions_from_ray(statement):
    assert output(f"{statement}; import ray; print(engine is ray, ray.__spec__.name)") == (
        "True ray\n"
    )


def test_a_missing_ray_and_an_unknown_engine_are_explained(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE.parent))
    stderr = run(sys.executable, "-S", "-c", "import localray", status=1).stderr
    assert "Install the extra localray[ray]" in stderr

    monkeypatch.setenv("LOCALRAY_ENGINE", "dask")
    assert "must be 'localray' or 'ray', but is 'dask'" in error("import localray")


@pytest.mark.parametrize(("variable", "engine"), [("", "ray"), ("localray", "localray")])
def test_a_worker_of_ray_needs_no_variable(monkeypatch, variable, engine):
    monkeypatch.setenv("LOCALRAY_ENGINE", variable)
    source = "import os, ray._private.worker, localray as l; print(l.__name__, os.environ[{!r}])"

    assert run(*PYTHON, source.format("LOCALRAY_ENGINE")).stdout == f"{engine} {engine}\n"


@pytest.mark.parametrize("first", ["ray", "localray"])
def test_the_hand_off_outranks_the_alias(monkeypatch, first):
    source = f"""
        import {first}, os, ray, localray, localray.compat
        localray.compat.install()
        print(ray is localray, ray.__name__, "compat" in os.environ["PYTHONPATH"])
    """
    assert output(source, *RUN) == "True ray False\n"

    monkeypatch.delenv("LOCALRAY_ENGINE")
    assert output(source, *RUN, "env", "LOCALRAY_ENGINE=ray") == "True ray False\n"


def test_the_command_sends_its_user_to_that_of_ray():
    command = (sys.executable, "-m", "localray")

    assert "`localray stop` does not work on Ray" in run(*command, "stop", status=1).stderr
    assert "localray, version" in run(*command, "--version").stdout


def test_each_expected_difference_is_documented_and_has_its_tests():
    manual = (PACKAGE.parent / "docs/reference/differences.md").read_text()
    sources = "".join((PACKAGE.parent / "tests" / module).read_text() for module in table.MODULES)

    for difference, tests in table.DIFFERENCES.items():
        assert f"\n| {difference} |" in manual
        for test in tests:
            assert sources.count(f"def {test.partition('[')[0]}(") == 1, test


def test_the_differential_suite_imports_nothing_that_the_hand_off_refuses():
    internals = "client|control|node|protocol|store|transport|worker|driver|calls|shipping|cluster"
    at_top_level = re.compile(rf"(?m)^(?:from|import) localray\.(?:{internals})\b.*")

    for module in table.MODULES:
        assert not at_top_level.findall((PACKAGE.parent / "tests" / module).read_text()), module
