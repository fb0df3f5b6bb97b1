"""The driver is killed, interrupted or out of disk."""

import errno
import os
import random
import re
import signal
from pathlib import Path

import pytest

from localray import tune
from localray.tune.storage.reading import read_experiment
from tests.store.test_store import run_with_mounts
from tests.support import start_driver, wait_until
from tests.tune.trainables import content_of, count_up

TRIALS, STEPS = 30, 4

# Kills itself just before its Nth line of Tune's storage code, which is where a crash can harm.
SUICIDAL = f"""
    import os, signal, sys
    import localray as ray
    from localray import tune
    from localray.tune.storage import writing
    from tests.tune.trainables import content_of, report_with_checkpoint

    def train(config):
        checkpoint = tune.get_checkpoint()
        for step in range(int(content_of(checkpoint)) if checkpoint else 0, {STEPS}):
            report_with_checkpoint({{"step": step + 1}}, step + 1)
            with open("../../acknowledged", "a") as log:
                log.write(f"{{config['x']}} {{step + 1}}\\n")

    lines_left = int(os.environ["LINES_TO_LIVE"])

    def count_down(frame, event, argument):
        global lines_left
        writers = ("writing.py", "appending.py", "files.py", "shelf.py")
        if not frame.f_code.co_filename.endswith(writers):
            return None
        lines_left -= 1
        if lines_left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return count_down

    writing._PERIOD, writing._TIME_SHARE = 0.01, 1  # So that kills land in snapshots too.
    if tune.Tuner.can_restore("exp"):
        tuner = tune.Tuner.restore("exp", train)
    else:
        tuner = tune.Tuner(
            train,
            param_space={{"x": tune.grid_search(range({TRIALS}))}},
            run_config=tune.RunConfig(
                "exp", ".", checkpoint_config=tune.CheckpointConfig(num_to_keep=1), verbose=0
            ),
        )
    sys.settrace(count_down)
    tuner.fit()
"""


def test_no_kill_loses_a_result_or_a_checkpoint_or_counts_a_trial_twice(runtime, tmp_path):
    moments = random.Random(4)
    (tmp_path / "acknowledged").touch()
    ids, kills = {}, 0

    for lines in [*(moments.randrange(1, 1000) for _ in range(20)), -1]:
        env = {"LINES_TO_LIVE": str(lines), "RAY_ADDRESS": runtime.address_info["address"]}
        with start_driver(tmp_path, SUICIDAL, env=env) as driver:
            _, stderr = driver.communicate()
        assert driver.returncode in (0, -signal.SIGKILL), stderr
        kills += driver.returncode != 0
        if not tune.Tuner.can_restore(tmp_path / "exp"):
            continue
        acknowledged = (tmp_path / "acknowledged").read_text().splitlines()
        trials = read_experiment(tmp_path / "exp").trials
        assert [trial.config["x"] for trial in trials] == list(range(len(trials)))
        assert len(trials) >= len(ids)
        for x, trial in enumerate(trials):
            assert ids.setdefault(x, trial.trial_id) == trial.trial_id
            if trial.last_result:
                assert int(content_of(trial.checkpoint)) == trial.last_result["step"]
        for x, step in (map(int, line.split()) for line in acknowledged):
            assert trials[x].last_result["step"] >= step

    assert kills >= 15
    assert len(acknowledged) == len(set(acknowledged))
    assert [trial.status for trial in trials] == ["TERMINATED"] * TRIALS
    assert [trial.metric_analysis["step"]["count"] for trial in trials] == [STEPS] * TRIALS
    for result in tune.ResultGrid(tune.ExperimentAnalysis(tmp_path / "exp")):
        rows = result.metrics_dataframe
        assert set(rows["step"]) == set(range(1, STEPS + 1))
        assert not rows.duplicated(["step", "pid"]).any(), "a row is repeated, but not its work"


INTERRUPTED = """
    import os, pathlib, signal, threading
    from localray import tune
    from tests.tune.trainables import Counter

    class Slow(Counter):
        def cleanup(self):
            if os.path.exists("../../hang"):
                pathlib.Path("../../cleaning").touch()
                threading.Event().wait()

    class Announce(tune.Callback):
        def on_checkpoint(self, **info):
            pathlib.Path("saved").touch()

    def mine(*_):
        pass

    signal.signal(signal.SIGINT, mine)
    every_step = tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=1)
    config = tune.RunConfig("exp", ".", checkpoint_config=every_step, callbacks=[Announce()])
    try:
        print("results:", len(tune.Tuner(Slow, run_config=config).fit()))
    except KeyboardInterrupt:
        print("forced")
    print("handler is back:", signal.getsignal(signal.SIGINT) is mine)
"""


@pytest.mark.parametrize(("twice", "printed"), [(False, "results: 1"), (True, "forced")])
def test_ctrl_c_saves_first_and_a_second_leaves_at_once(tmp_path, twice, printed):
    if twice:
        (tmp_path / "hang").touch()
    with start_driver(tmp_path, INTERRUPTED) as driver:
        try:
            wait_until((tmp_path / "saved").exists, "the trial has a checkpoint")
            driver.send_signal(signal.SIGINT)
            if twice:
                wait_until((tmp_path / "cleaning").exists, "the trial hangs in its cleanup")
                driver.send_signal(signal.SIGINT)
            stdout, stderr = driver.communicate(timeout=30)
        finally:
            driver.kill()

    assert stdout.splitlines()[-2:] == [printed, "handler is back: True"], stderr
    (trial,) = read_experiment(tmp_path / "exp").trials
    assert trial.status == "PENDING"
    assert int(content_of(trial.checkpoint)) == trial.last_result["count"]


def test_a_full_disk_in_the_driver_stops_the_run_in_a_restorable_state(fit, tmp_path):
    class FillDisk(tune.Callback):
        """Points the journal's descriptor at the device that is always full."""

        def on_trial_result(self, result, **info):
            if (result["step"], result["start"]) == (3, 0):
                (journal,) = tmp_path.glob("exp/journal-*")
                (link,) = (fd for fd in Path("/proc/self/fd").iterdir() if fd.resolve() == journal)
                with open("/dev/full", "wb") as full:
                    os.dup2(full.fileno(), int(link.name))

    with pytest.raises(tune.TuneError, match=r"disk is full.*Tuner\.restore"):
        fit(count_up, callbacks=[FillDisk()])

    (result,) = tune.Tuner.restore(tmp_path / "exp", count_up).fit()
    assert (result.metrics["start"], result.metrics["step"]) == (2, 4)


def test_a_full_disk_in_a_trial_is_not_held_against_it(fit, tmp_path):
    def fills_disk(config):
        if tune.get_checkpoint() is None:
            count_up({"steps": 1})
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        count_up({"steps": 2})

    with pytest.raises(tune.TuneError, match="disk is full"):
        fit(fills_disk)

    assert tune.Tuner.restore(tmp_path / "exp", fills_disk).fit()[0].metrics["step"] == 2


FILLS_A_REAL_DISK = """
    import contextlib, os
    from localray import tune
    from tests.tune.trainables import content_of, report_with_checkpoint

    def train(config):
        checkpoint = tune.get_checkpoint()
        for step in range(int(content_of(checkpoint)) if checkpoint else 0, 4):
            if step == 2 and not checkpoint:
                with contextlib.suppress(OSError), open("../../ballast", "wb") as ballast:
                    ballast.write(bytes(2 << 20))
            if step == 2 and not config["saves"]:
                tune.report({"text": "x" * 10_000})
            report_with_checkpoint({"step": step + 1}, step + 1)

    for saves in (True, False):
        options = {"name": str(saves), "storage_path": "disk", "verbose": 0}
        for _ in range(2):  # The second run finds the disk full when it starts.
            try:
                tune.run(train, config={"saves": saves}, resume="AUTO", **options)
            except tune.TuneError as error:
                print(error)
        os.remove("disk/ballast")
        (result,) = tune.Tuner.restore(f"disk/{saves}", train).fit()
        print([content_of(checkpoint) for checkpoint, _ in result.best_checkpoints])
"""


def test_a_really_full_disk_is_named_and_loses_nothing(tmp_path):
    lines = run_with_mounts(tmp_path, {"disk": "size=1m"}, FILLS_A_REAL_DISK).splitlines()

    assert lines[2::3] == ["['1', '2', '3', '4']"] * 2
    for line in (*lines[:2], *lines[3:5]):
        assert re.search(
            rf"disk is full.* in {tmp_path}/disk/\w+ .*No space.*{tmp_path}/disk/", line
        )
