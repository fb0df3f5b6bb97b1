"""What workers print, and what the runtime has to say, reaches the driver."""

import ctypes
import os
import re
import subprocess
import sys

import pytest

import localray as ray
from tests.support import PATIENCE, run_driver, start_driver, wait_until


@ray.remote
def say(text, end="\n"):
    print(text, end=end)
    return os.getpid()


@ray.remote
def fail(text):
    raise ValueError(text)


class Screen:
    """All that the driver has shown so far."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.out = self.err = ""

    def read(self):
        out, err = self._capsys.readouterr()
        self.out, self.err = self.out + out, self.err + err
        return self

    def after_shutdown(self):
        ray.shutdown()
        return self.read()


@pytest.fixture
def screen(capsys):
    return Screen(capsys)


def texts(output):
    return [line.partition(") ")[2] for line in output.splitlines()]


@pytest.mark.parametrize("ending", ["ray.shutdown()", "pass"])
def test_ten_lines_arrive_although_the_end_follows_at_once(tmp_path, ending):
    source = f"""
        import localray as ray

        say = ray.remote(lambda index: print(index))
        ray.get([say.remote(index) for index in range(10)])
        {ending}
    """
    stdout, stderr = run_driver(tmp_path, source)

    assert sorted(texts(stdout)) == [str(index) for index in range(10)]
    assert not stderr


def test_identical_lines_are_not_merged(runtime, screen):
    ray.get([say.remote("same") for _ in range(20)])

    assert texts(screen.after_shutdown().out) == ["same"] * 20


def test_each_line_names_its_task_or_actor_and_keeps_its_stream(runtime, screen):
    @ray.remote
    class Speaker:
        def warn(self):
            print("careful", file=sys.stderr)
            return os.getpid()

    calls = [say.options(name=f"job{index}").remote(index) for index in range(20)]
    pids, actor_pid = ray.get(calls), ray.get(Speaker.remote().warn.remote())

    screen.after_shutdown()
    expected = {f"(job{index} pid={pid}) {index}" for index, pid in enumerate(pids)}
    assert set(screen.out.splitlines()) == expected
    assert screen.err == f"(Speaker pid={actor_pid}) careful\n"


def test_a_line_arrives_while_its_task_still_runs(runtime, screen, gate):
    ref = ray.remote(lambda: (print("early"), gate.pass_through())).remote()

    wait_until(lambda: "early" in screen.read().out, "the line is shown")
    gate.open()
    ray.get(ref)


def test_native_output_and_that_of_subprocesses_arrives(runtime, screen):
    @ray.remote
    def native():
        ctypes.CDLL(None).printf(b"from C\n")
        os.write(1, b"from the descriptor\n")
        subprocess.run(["echo", "from a child"], stdout=sys.stdout, check=True)

    ray.get(native.remote())

    assert texts(screen.after_shutdown().out) == ["from C", "from the descriptor", "from a child"]


def test_a_flood_arrives_whole_and_in_order(runtime, screen):
    lines = [*map(str, range(20_000)), "", "x" * 300_000, "end"]

    ray.get(ray.remote(lambda: [print(line) for line in lines]).remote())

    assert texts(screen.after_shutdown().out) == lines


def test_pieces_of_a_line_are_joined_and_a_last_piece_is_not_lost(runtime, screen):
    @ray.remote
    def stutter():
        for piece in ("one ", "line\r\n", "no ", "newline"):
            print(piece, end="", flush=True)

    ray.get(stutter.remote())

    assert texts(screen.after_shutdown().out) == ["one line", "no newline"]


@pytest.mark.init(num_cpus=1)
def test_an_unfinished_line_is_not_credited_to_the_next_task(runtime, screen):
    pid = ray.get(say.options(name="first").remote("dangling", end=""))
    ray.get(say.options(name="second").remote("whole"))

    assert screen.after_shutdown().out == f"(first pid={pid}) dangling\n(second pid={pid}) whole\n"


def test_a_killed_actors_last_piece_arrives(runtime, screen):
    @ray.remote
    class Speaker:
        def mumble(self):
            print("last words", end="")

    actor = Speaker.remote()
    ray.get(actor.mumble.remote())
    ray.kill(actor)

    wait_until(lambda: "last words" in screen.read().out, "the piece is shown")


def test_bytes_that_are_not_utf8_are_escaped(runtime, screen):
    ray.get(ray.remote(lambda: (os.write(1, b"caf\xe9\n"), print("né \udc80"))).remote())

    assert texts(screen.after_shutdown().out) == [r"caf\xe9", r"né \udc80"]


def test_a_driver_limited_to_ascii_still_gets_the_line(tmp_path):
    source = """
        import localray as ray

        ray.get(ray.remote(lambda: print("caf\\xe9")).remote())
    """
    stdout, _ = run_driver(tmp_path, source, env={"PYTHONIOENCODING": "ascii"})

    assert texts(stdout) == [r"caf\xe9"]


def test_a_driver_whose_reader_has_gone_still_finishes(tmp_path):
    source = """
        import os
        import localray as ray

        input()
        ray.get([ray.remote(lambda: print("x" * 2**17)).remote() for _ in range(4)])
        ray.shutdown()
        os._exit(7)
    """
    with start_driver(tmp_path, source) as driver:
        driver.stdout.close()  # As `| head` does.
        print(file=driver.stdin, flush=True)

        assert driver.wait(PATIENCE) == 7
        assert not driver.stderr.read()


def test_tqdm_updates_one_line(runtime, screen, gate):
    @ray.remote
    def count():
        from tqdm import tqdm

        for step in tqdm(range(50), mininterval=0):
            if step == 25:
                gate.pass_through()

    ref = count.remote()
    wait_until(lambda: "25/50" in screen.read().err, "the bar shows how far the task is")
    gate.open()
    ray.get(ref)

    shown = screen.after_shutdown().err
    assert shown.count("\n") == 1
    assert re.match(r"\(count pid=\d+\) 100%.*50/50", shown.rpartition("\r")[2])


def test_a_progress_line_does_not_swallow_another_workers_line(runtime, screen, gate):
    ray.remote(lambda: (print("\r10%", end=""), gate.pass_through())).remote()
    wait_until(lambda: "10%" in screen.read().out, "the progress is shown")

    pid = ray.get(say.remote("news"))

    assert f"(say pid={pid}) news" in screen.after_shutdown().out.split("\n")


@pytest.mark.init(log_to_driver=False)
def test_log_to_driver_false_silences_workers(runtime, screen):
    ray.get(say.remote("x" * 2**20))  # More than a pipe holds.

    screen.after_shutdown()
    assert (screen.out, screen.err) == ("", "")


def test_each_driver_gets_only_its_own_output(runtime, screen, tmp_path):
    source = """
        import localray as ray

        ray.get(ray.remote(lambda: print("theirs")).remote())
    """
    ray.get(say.remote("ours"))
    stdout, _ = run_driver(tmp_path, source, env={"RAY_ADDRESS": runtime["address"]})

    assert texts(stdout) == ["theirs"]
    assert texts(screen.after_shutdown().out) == ["ours"]


def test_an_error_whose_ref_was_dropped_before_it_came_is_reported(runtime, screen):
    fail.remote("nobody looks")

    wait_until(lambda: "nobody looks" in screen.read().err, "the error is reported")
    assert re.search("Unhandled error.*fail", screen.err)


def test_an_error_dropped_unread_is_reported_by_an_idle_driver(runtime, screen):
    ref = fail.remote("nobody looks")
    ray.wait([ref])
    wait_until(lambda: ray.available_resources().get("CPU") == 2, "all is quiet")

    del ref

    wait_until(lambda: "nobody looks" in screen.read().err, "the error is reported")


def test_an_error_dropped_unread_in_a_task_is_reported(runtime, screen):
    @ray.remote
    def careless():
        ray.wait([fail.remote("nobody looks")])

    ray.get(careless.remote())

    wait_until(lambda: "nobody looks" in screen.read().err, "the error is reported")
    assert "Unhandled error" in screen.err


def test_an_error_that_was_read_or_passed_on_is_not_reported(runtime, screen):
    with pytest.raises(ValueError, match="read"):
        ray.get(fail.remote("read"))
    with pytest.raises(ValueError, match="passed on"):
        ray.get(say.remote(fail.remote("passed on")))

    assert not screen.after_shutdown().err


def test_the_report_can_be_switched_off(runtime, screen, monkeypatch):
    monkeypatch.setenv("RAY_IGNORE_UNHANDLED_ERRORS", "1")

    ray.wait([fail.remote("nobody looks")])

    assert not screen.after_shutdown().err
