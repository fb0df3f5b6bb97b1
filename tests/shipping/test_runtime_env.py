"""Environment variables for a job, a task or an actor."""

import os
import subprocess
import sys

import pytest

import localray as ray
from localray.exceptions import RuntimeEnvSetupError
from tests.support import PATIENCE, run_driver


@ray.remote
def read(*names):
    return [os.environ.get(name) for name in names]


@ray.remote
def call(function):
    return function()


def env(**variables):
    return {"env_vars": variables}


def test_a_tasks_variables_reach_only_that_task(runtime):
    colours = ["red", None, "blue", "red", None] * 4

    refs = [
        read.options(runtime_env=env(COLOUR=colour) if colour else None).remote("COLOUR")
        for colour in colours
    ]

    assert ray.get(refs) == [[colour] for colour in colours]
    assert "COLOUR" not in os.environ


def test_values_arrive_verbatim_and_reach_subprocesses(runtime):
    variables = {"EMPTY": "", "AWKWARD": "a=b 'c' \"d\"\né; *"}
    task = call.options(runtime_env=env(**variables))

    def through_a_subprocess():
        return [subprocess.check_output(["printenv", name]).decode()[:-1] for name in variables]

    assert ray.get(task.remote(through_a_subprocess)) == list(variables.values())


@pytest.mark.init(runtime_env=env(COLOUR="red", SIZE="large"))
def test_a_task_adds_to_and_overrides_the_jobs_variables(runtime):
    names = "COLOUR", "SIZE", "SHAPE"
    special = read.options(runtime_env=env(COLOUR="blue", SHAPE="round"))

    assert ray.get(special.remote(*names)) == ["blue", "large", "round"]
    assert ray.get(read.remote(*names)) == ["red", "large", None]
    assert "SIZE" not in os.environ


def test_children_inherit_and_override_their_parents_variables(runtime):
    def parent():
        special = read.options(runtime_env=env(COLOUR="blue"))
        return ray.get([read.remote("COLOUR", "SIZE"), special.remote("COLOUR", "SIZE")])

    for size in "large", "small":
        ref = call.options(runtime_env=env(COLOUR="red", SIZE=size)).remote(parent)

        assert ray.get(ref) == [["red", size], ["blue", size]]


def test_an_actor_has_its_variables_and_passes_them_on(runtime):
    @ray.remote(runtime_env=env(COLOUR="red"))
    class Painter:
        def colours(self):
            return [os.environ["COLOUR"], *ray.get(read.remote("COLOUR"))]

    painter = Painter.remote()

    assert ray.get(painter.colours.remote()) == ["red", "red"]


def test_options_replace_the_decorators_environment(runtime):
    @ray.remote(runtime_env=env(COLOUR="red", SIZE="large"))
    def describe():
        return os.environ.get("COLOUR"), os.environ.get("SIZE")

    assert ray.get(describe.options(runtime_env=env(COLOUR="blue")).remote()) == ("blue", None)
    assert ray.get(describe.options(num_cpus=0).remote()) == ("red", "large")


def test_equal_environments_share_workers(runtime):
    refs = [call.options(runtime_env=env(COLOUR="red")).remote(os.getpid) for _ in range(30)]

    assert len(set(ray.get(refs))) <= 4


def test_a_retry_has_the_same_variables(runtime, gate):
    def crash_once():
        return os.environ["COLOUR"] if gate.arrive() > 1 else os._exit(1)

    assert ray.get(call.options(runtime_env=env(COLOUR="red")).remote(crash_once)) == "red"


def test_a_value_may_extend_an_existing_variable(runtime):
    task = read.options(runtime_env=env(PATH="/tools:${PATH}", COLOUR="<${NO_SUCH_VARIABLE}>"))
    [path] = ray.get(read.remote("PATH"))

    assert ray.get(task.remote("PATH", "COLOUR")) == [f"/tools:{path}", "<>"]


def test_workers_inherit_the_drivers_environment_as_it_was_at_init(tmp_path):
    stdout, _ = run_driver(
        tmp_path,
        """
        import os
        import localray as ray

        os.environ["BEFORE"] = "before"
        ray.init("local", num_cpus=1)
        os.environ["AFTER"] = "after"
        names = "INHERITED", "BEFORE", "AFTER"
        read = ray.remote(lambda: [os.environ.get(name) for name in names])
        print(ray.get(read.remote()))
        """,
        env={"INHERITED": "shell"},
    )

    assert "['shell', 'before', None]" in stdout


def test_variables_are_set_before_the_tasks_module_is_imported(tmp_path):
    (tmp_path / "settings.py").write_text(
        "import os\nCOLOUR = os.environ.get('COLOUR')\ndef colour(): return COLOUR\n"
    )

    stdout, _ = run_driver(
        tmp_path,
        """
        import localray as ray
        from settings import colour

        ray.init("local", num_cpus=1)
        plain = ray.remote(lambda: colour())
        red = plain.options(runtime_env={"env_vars": {"COLOUR": "red"}})
        print([ray.get(task.remote()) for task in (plain, red, plain)])
        """,
    )

    assert "[None, 'red', None]" in stdout


def test_pythonpath_makes_a_module_importable(runtime, tmp_path):
    (tmp_path / "faraway.py").write_text("ANSWER = 42")
    task = call.options(runtime_env=env(PYTHONPATH=str(tmp_path)))

    assert ray.get(task.remote(lambda: __import__("faraway").ANSWER), timeout=PATIENCE) == 42
    with pytest.raises(ModuleNotFoundError):
        ray.get(call.remote(lambda: __import__("faraway").ANSWER))


def test_variables_that_python_reads_at_start_take_effect(runtime):
    variables = {"PYTHONHASHSEED": "7"}
    command = [sys.executable, "-c", "print(hash('text'))"]
    expected = int(subprocess.check_output(command, env={**os.environ, **variables}))

    def parent():
        return hash("text"), ray.get(call.remote(lambda: hash("text")))

    assert ray.get(call.options(runtime_env=env(**variables)).remote(parent)) == (expected,) * 2


@pytest.mark.init(runtime_env=env(PYTHONINTMAXSTRDIGITS="777"))
@pytest.mark.skipif(not hasattr(sys, "get_int_max_str_digits"), reason="needs Python 3.10.7")
def test_a_jobs_start_up_variables_take_effect(runtime):
    assert ray.get(call.remote(lambda: sys.get_int_max_str_digits())) == 777


def test_an_environment_whose_workers_cannot_start_fails_the_task(runtime):
    ref = read.options(runtime_env=env(PYTHONHASHSEED="not a number")).remote("HOME")

    # The interpreter's own complaint, which names the variable, must reach the caller.
    try:
        with pytest.raises(RuntimeEnvSetupError, match="PYTHONHASHSEED"):
            ray.get(ref, timeout=PATIENCE)
    finally:
        ray.cancel(ref)  # Ray would try for ever, and keep later tests' workers from starting.

    assert ray.get(read.options(num_cpus=2).remote("COLOUR"), timeout=PATIENCE) == [None]
