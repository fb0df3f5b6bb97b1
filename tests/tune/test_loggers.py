import csv
import errno
import json
import math
import os
import struct
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.record_writer import masked_crc32c

from localray.filesystems.files import append
from localray.tune.logger import CSVLoggerCallback, LoggerCallback
from localray.tune.logger.callbacks import default_loggers


def log(directory, results, config=None):
    """One run of a trial, under new loggers."""
    config = config or {}
    trial = SimpleNamespace(
        trial_id="a", local_path=str(directory), config=config, evaluated_params=config
    )
    for logger in default_loggers([]):
        logger.on_trial_start(iteration=0, trials=[trial], trial=trial)
        for result in results:
            logger.on_trial_result(iteration=0, trials=[trial], trial=trial, result=result)


def rows(directory):
    with open(directory / "progress.csv", newline="") as file:
        return list(csv.reader(file))


def results(directory):
    return [json.loads(line) for line in (directory / "result.json").read_text().splitlines()]


def events(directory):
    (path,) = directory.glob("events.out.tfevents.*")
    data = path.read_bytes()
    while data:
        length, checksum = struct.unpack("<QI", data[:12])
        assert checksum == masked_crc32c(data[:8])
        body, data = data[12 : 12 + length], data[12 + length :]
        assert struct.unpack("<I", data[:4]) == (masked_crc32c(body),)
        data = data[4:]
        yield Event.FromString(body)


def test_json_files_hold_any_config_and_result(tmp_path):
    result = {"loss": np.float32(0.5), "curve": np.arange(2), "by": {(1, 2): math.inf}}

    log(tmp_path, [result], {"kind": int, "text": "\ud800\n"})

    assert results(tmp_path) == [{"loss": 0.5, "curve": [0, 1], "by": {"(1, 2)": math.inf}}]
    params = json.loads((tmp_path / "params.json").read_text())
    assert params == {"kind": "<class 'int'>", "text": "\ud800\n"}


def test_csv_has_a_flattened_column_for_each_name_however_late(tmp_path):
    first = {"a": 1, "n": {"b": np.float64(-0.5)}, "text": 'x,"y"\nz', "config": {"c": 1}}

    log(tmp_path, [first, {"late": 1, "a": 2}])

    assert rows(tmp_path) == [
        ["a", "n/b", "text", "late"],
        ["1", "-0.5", 'x,"y"\nz', ""],
        ["2", "", "", "1"],
    ]


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"])
def test_a_cell_that_a_spreadsheet_would_run_stays_text(tmp_path, formula):
    log(tmp_path, [{formula: formula, "number": "-1.5"}])
    log(tmp_path, [{formula: 1}])

    assert rows(tmp_path) == [[f"'{formula}", "number"], [f"'{formula}", "-1.5"], ["1", ""]]


def test_a_restored_trial_appends_after_the_last_whole_line(tmp_path):
    log(tmp_path, [{"a": 1, "b": 2}])
    for name in ("result.json", "progress.csv"):
        append(str(tmp_path / name), b'"torn' * 30_000)

    log(tmp_path, [{"b": 4, "a": 3}])

    assert results(tmp_path) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert rows(tmp_path) == [["a", "b"], ["1", "2"], ["3", "4"]]


def test_a_full_disk_leaves_no_half_line(tmp_path, monkeypatch):
    log(tmp_path, [{"a": 1}])
    write, room = os.write, iter([3])

    def write_until_full(fd, data):
        for size in room:
            return write(fd, data[:size])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*result\.json"):
        patch.setattr(os, "write", write_until_full)
        append(str(tmp_path / "result.json"), b'{"a": 2}\n')

    assert (tmp_path / "result.json").read_text() == '{"a": 1}\n'


def test_tensorboards_own_messages_read_the_events(tmp_path):
    result = {"training_iteration": 300, "n": {"loss": np.float32(0.25)}, "big": -1e99}
    unplottable = {"text": "1", "nan": math.nan, "list": [1, 2], "config": {"lr": 1}}

    log(tmp_path, [result | unplottable], {"lr": 0.1, "kind": "é", "on": True})

    header, params, scalars = events(tmp_path)
    assert header.file_version == "brain.Event:2"
    assert scalars.step == 300
    assert {value.tag: value.simple_value for value in scalars.summary.value} == {
        "ray/tune/n/loss": 0.25,
        "ray/tune/big": -math.inf,
    }
    content = params.summary.value[0].metadata.plugin_data.content
    given = HParamsPluginData.FromString(content).session_start_info.hparams
    assert (given["lr"].number_value, given["kind"].string_value) == (0.1, "é")
    assert given["on"].bool_value


def test_no_file_stays_open_for_an_unfinished_trial(tmp_path):
    log(tmp_path, [{"a": 1}])

    assert len(os.listdir(tmp_path)) == 4
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_a_users_logger_replaces_the_default_of_its_kind(monkeypatch):
    class Mine(CSVLoggerCallback):
        pass

    def names(callbacks):
        return [type(logger).__name__ for logger in default_loggers(callbacks)]

    assert names([Mine(), LoggerCallback()]) == ["JsonLoggerCallback", "TBXLoggerCallback"]
    monkeypatch.setenv("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    assert names(None) == ["JsonLoggerCallback"]
