"""`breakpoint()` in workers, on a real terminal."""

import re
import sys
import textwrap

import pexpect
import pytest

from tests.support import PATIENCE, run_driver

PRELUDE = """
import localray as ray
ray.init({options})

@ray.remote
def double(x):
    print("on my way")
    breakpoint()
    y = 2 * x
    return y
"""


@pytest.fixture
def start(tmp_path):
    children = []

    def start(source, options="num_cpus=2"):
        script = tmp_path / "program.py"
        script.write_text(PRELUDE.format(options=options) + textwrap.dedent(source))
        child = pexpect.spawn(sys.executable, [str(script)], encoding="utf-8", timeout=PATIENCE)
        children.append(child)
        child.delaybeforesend = None
        return child

    yield start
    for child in children:
        child.close(force=True)


def enter(child, line):
    """Type at the next prompt, and return what was shown before that prompt."""
    child.expect_exact("(Pdb) ")
    child.sendline(line)
    return child.before


def leave_the_breakpoints_line(child):
    if sys.version_info >= (3, 13):  # Until then, pdb stopped only on the next one.
        enter(child, "next")


def finish(child):
    child.expect(pexpect.EOF)
    assert child.wait() == 0, child.before
    return child.before


def test_a_task_can_be_inspected_changed_and_stepped_to_its_end(start):
    child = start("""
        print("result", ray.get(double.remote(4)))
        print("next", ray.get(ray.remote(lambda: 1).remote()))
        """)

    assert re.search(r"Debugging double \(pid=\d+.*-> ", enter(child, "x = 10"), re.S)
    leave_the_breakpoints_line(child)
    enter(child, "next")
    assert "-> return y" in enter(child, "print('y is', y)")
    assert "y is 20" in enter(child, "next")
    assert "--Return--" in enter(child, "step")
    assert re.search("result 20.*next 1", finish(child), re.S)


def test_debuggers_take_turns(start):
    child = start(f"""
        from localray.debugging import terminal
        terminal._TURN = {PATIENCE}  # So a slow machine does not make a step look like a wait.
        print(ray.get([double.remote(x) for x in ("left", "right")]))
        """)

    seen = []
    for _ in range(2):
        assert "Debugging double" in enter(child, "p x")
        shown = enter(child, "p x") + (last := enter(child, "continue"))
        seen += re.findall("'(left|right)'", shown)
        assert "Debugging" not in last

    assert seen in (["left"] * 2 + ["right"] * 2, ["right"] * 2 + ["left"] * 2)
    assert "['leftleft', 'rightright']" in finish(child)


@pytest.mark.parametrize("options", ["num_cpus=2", "local_mode=True"])
def test_a_step_that_waits_for_another_debugger_gives_way(start, options):
    child = start(
        """
        @ray.remote
        def inner():
            ray.util.pdb.set_trace()
            return 5

        @ray.remote
        class Outer:
            async def run(self):
                ray.util.pdb.set_trace()
                value = ray.get(inner.remote())
                return value

        print("result", ray.get(Outer.remote().run.remote()))
        """,
        options,
    )

    assert "Debugging Outer.run" in enter(child, "where")
    leave_the_breakpoints_line(child)
    enter(child, "next")
    assert "Debugging inner" in enter(child, "continue")
    assert "Debugging Outer.run" in enter(child, "continue")
    assert "result 5" in finish(child)


def test_quitting_fails_the_task_and_a_dead_worker_frees_the_terminal(start, tmp_path):
    child = start(f"""
        import bdb, os, time
        try:
            ray.get(double.remote(1))
        except bdb.BdbQuit:
            print("it quit")
        ref = double.remote(2)
        while not os.path.exists({str(tmp_path / "cancel")!r}):
            time.sleep(0.01)
        ray.cancel(ref, force=True)
        print("result", ray.get(double.remote(3)))
        double.remote(4)
        while not os.path.exists({str(tmp_path / "end")!r}):
            time.sleep(0.01)
        """)

    enter(child, "quit")
    child.expect_exact("(Pdb) ")
    assert "it quit" in child.before
    (tmp_path / "cancel").touch()
    assert "was ended" in enter(child, "continue")
    child.expect_exact("(Pdb) ")
    assert "result 6" in child.before
    (tmp_path / "end").touch()
    assert "Traceback" not in finish(child)


def test_with_no_terminal_the_task_goes_on_and_the_driver_says_so(tmp_path):
    source = PRELUDE.format(options="") + textwrap.dedent("""
        off = double.options(runtime_env={"env_vars": {"PYTHONBREAKPOINT": "0"}})
        print(ray.get([double.remote(1), off.remote(2)]))
        """)

    stdout, stderr = run_driver(tmp_path, source)

    assert "[2, 4]" in stdout
    assert stderr.count("no terminal") == 1
    assert "driver.py(" in stderr
