"""Progress bars, ours and tqdm's, as a terminal, a log and a real notebook kernel show them."""

import json
import re
import sys
import textwrap
import threading

import pexpect
import pyte
import pytest
import tqdm

import localray as ray
from localray.experimental import tqdm_ray
from localray.node.output import Lines
from localray.util import progress
from tests.support import PATIENCE, run_driver, wait_until

tqdm.tqdm.monitor_interval = 0  # Its thread would outlive the test.


class Terminal:
    """Runs a driver on a pseudo-terminal, and emulates the screen."""

    def __init__(self, directory, source):
        script = directory / "driver.py"
        script.write_text(textwrap.dedent(source))
        self._screen = pyte.Screen(80, 24)
        self._stream = pyte.ByteStream(self._screen)
        self.child = pexpect.spawn(sys.executable, [str(script)], dimensions=(24, 80))

    def lines(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip().split("\n")

    def wait_for(self, pattern):
        while not re.search(pattern, "\n".join(self.lines())):
            self._read()
        return self.lines()

    def wait_for_end(self):
        with pytest.raises(pexpect.EOF):
            while True:
                self._read()
        assert self.child.wait() == 0, self.lines()
        return self.lines()

    def _read(self):
        self._stream.feed(self.child.read_nonblocking(4096, PATIENCE))


@pytest.fixture
def terminal(tmp_path):
    """The driver gets `ray`, and `hold()`, which returns once the test calls `release()`."""
    prelude = f"""
        import os, time
        import localray as ray

        def hold():
            while not os.path.exists({str(tmp_path / "released")!r}):
                time.sleep(0.005)

        ray.init(num_cpus=3)
    """
    started = []

    def start(source):
        started.append(Terminal(tmp_path, prelude + source))
        started[-1].release = (tmp_path / "released").touch
        return started[-1]

    yield start
    for each in started:
        each.child.close(force=True)


def test_progress_returns_its_refs_and_raises_no_error_of_theirs(runtime, capsys):
    good, bad = ray.put(1), ray.remote(lambda: 1 / 0).remote()

    assert progress(iter([good, bad, good]), "sums") == [good, bad, good]

    assert re.fullmatch(r"sums: 2/2 \(100%\) in \d+:\d\d\n", capsys.readouterr().err)
    with pytest.raises(ZeroDivisionError):
        ray.get(bad)


def test_progress_takes_only_refs(runtime):
    assert progress([]) == []
    for wrong in (ray.put(1), [1], None):
        with pytest.raises(TypeError, match="takes a list of ObjectRefs"):
            progress(wrong)


def test_progress_stays_below_what_tasks_print(terminal):
    screen = terminal("""
        slow = ray.remote(lambda: (hold(), print("news"), time.sleep(0.3))).options(name="slow")
        ray.util.progress([ray.put(0), slow.remote()], "sums")
    """)
    (halfway,) = screen.wait_for(r"1/2 \(50%\)")
    screen.release()

    lines = screen.wait_for_end()

    assert re.match("sums (█{15}░{15}|#{15}-{15}) ", halfway)
    assert len(lines) == 2
    assert any(re.fullmatch(r"\(slow pid=\d+\) news", line) for line in lines)
    assert any(re.fullmatch(r"sums \S+ 2/2 \(100%\) in \S+", line) for line in lines)


def test_the_bars_of_several_tasks_share_a_line_and_each_leaves_its_last(terminal):
    screen = terminal("""
        @ray.remote
        def count():
            from tqdm import tqdm

            for step in tqdm(range(50), mininterval=0, miniters=1):
                if step == 25:
                    hold()
                    tqdm.write("halfway")

        ray.get([count.remote() for _ in range(3)])
    """)
    assert len(screen.wait_for(r" 50%.*\(\+2 more: 50% 50%\)")) == 1
    screen.release()

    texts = [line.partition(") ")[2] for line in screen.wait_for_end()]

    assert sorted(text[:7].partition("|")[0] for text in texts) == ["100%"] * 3 + ["halfway"] * 3


def test_nested_bars_leave_only_the_outer_one(terminal):
    screen = terminal("""
        @ray.remote
        def train():
            from tqdm import trange

            for _ in trange(3, desc="epochs", mininterval=0):
                for step in trange(20, desc="batches", mininterval=0, miniters=1, leave=False):
                    if step == 10:
                        hold()

        print("before")
        ray.get(train.remote())
    """)
    assert len(screen.wait_for("epochs: +0% > batches: +50%")) == 2
    screen.release()

    before, bar = screen.wait_for_end()

    assert before == "before"
    assert re.match(r"\(train pid=\d+\) epochs: 100%", bar)


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_three_nested_bars_leave_one_line_however_their_writes_are_read(size, monkeypatch):
    # Its own lock would start multiprocessing's resource tracker.
    monkeypatch.setattr(tqdm.tqdm, "_lock", threading.RLock(), raising=False)

    class Writes(list):
        write = list.append

    options = {"file": (writes := Writes()), "mininterval": 0}
    for _ in tqdm.trange(2, desc="outer", **options):
        for _ in tqdm.trange(2, leave=False, **options):
            list(tqdm.trange(2, leave=False, **options))
    lines = Lines(b"", is_stderr=True)

    reads = ["".join(writes[at : at + size]).encode() for at in range(0, len(writes), size)]
    (line,) = [line for data in reads for output in lines.feed(data) for line in output.lines]

    assert line.startswith("outer: 100%")


def test_a_bar_that_is_broken_off_ends_its_line(runtime, capsys):
    @ray.remote
    class Quitter:
        def count(self):
            with tqdm.tqdm(total=10) as bar:
                bar.update(3)

    quitter, shown = Quitter.remote(), []
    quitter.count.remote()

    def has_ended():
        shown.append(capsys.readouterr().err)
        return re.search(r"3/10[^\r]*\n", "".join(shown))

    wait_until(has_ended, "the line has ended")


def test_rays_own_tqdm_works_in_a_task_and_as_an_actor(runtime, capsys):
    bar = ray.remote(tqdm_ray.tqdm).remote(total=2, desc="shared")
    ray.get([bar.update.remote(1), bar.update.remote(1), bar.close.remote()])
    assert ray.get(ray.remote(lambda: sum(tqdm_ray.tqdm(range(4), desc="own"))).remote()) == 6

    ray.shutdown()
    shown = capsys.readouterr().err
    assert re.search("shared: 100%.*2/2", shown)
    assert re.search("own: 100%.*4/4", shown)


KERNEL = """
    import json, os
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=os.environ["RAY_TMPDIR"] + "/kernel")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    messages = []
    try:
        client.wait_for_ready(timeout=60)
        client.execute_interactive(os.environ["CELL"], output_hook=messages.append, timeout=60)
        print(json.dumps([(message["msg_type"], message["content"]) for message in messages]))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
"""
CELL = """
import localray as ray

@ray.remote
def count():
    from tqdm.auto import tqdm

    return sum(tqdm(range(50), mininterval=0))

ray.init(num_cpus=2)
assert ray.get(ray.util.progress([count.remote(), count.remote()], "<b>sums")) == [1225] * 2
ray.shutdown()
"""


def test_a_notebook_updates_one_bar_in_place_and_keeps_one_line_of_each_tqdm(tmp_path):
    homes = dict.fromkeys(("IPYTHONDIR", "JUPYTER_DATA_DIR"), str(tmp_path / "jupyter"))

    messages = json.loads(run_driver(tmp_path, KERNEL, env={"CELL": CELL, **homes})[0])

    def contents(kind):
        return [content for type, content in messages if type == kind]

    assert not contents("error")
    (first,), last = contents("display_data"), contents("update_display_data")[-1]
    assert first["transient"]["display_id"] == last["transient"]["display_id"]
    assert '&lt;b&gt;sums <progress value="2" max="2">' in last["data"]["text/html"]
    text = "".join(content["text"] for content in contents("stream"))
    shown = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    assert [bool(re.match(r"\(count pid=\d+\) 100%.*50/50", line)) for line in shown] == [True] * 2
