"""The files in which population-based training logs its replacements.

Each line is a JSON list: the replaced trial, the copied one, how far each had come, the copied
config, and its mutation. `pbt_global.txt` has every replacement. `pbt_policy_ID.txt` has those that
lead to the state of one trial, which are its schedule of configs.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from localray.filesystems import files
from localray.tune.logger.text import to_json
from localray.tune.search.space import Config

if TYPE_CHECKING:
    from localray.tune.trial import Trial


class Change(NamedTuple):
    iteration: float  # The config holds for the steps after this one.
    config: Config


def log_replacement(trial: Trial, source: Trial, config: Config) -> None:
    """Call this before `trial` takes over the latest checkpoint of `source`."""
    reached = trial.last_result.get("training_iteration", 0)
    copied = source.saved_checkpoints[-1].metrics.get("training_iteration", 0)
    line = to_json([trial.trial_id, source.trial_id, reached, copied, source.config, config]) + "\n"
    directory = Path(trial.local_path).parent
    with open(directory / "pbt_global.txt", "a", encoding="utf-8") as log:
        log.write(line)
    inherited = directory / f"pbt_policy_{source.trial_id}.txt"
    earlier = inherited.read_bytes() if inherited.exists() else b""
    files.write(str(directory / f"pbt_policy_{trial.trial_id}.txt"), earlier + line.encode())


def read_policy(path: str) -> tuple[Config | None, list[Change]]:
    """The first config, and the changes to it. An empty file has neither."""
    if not os.path.isfile(path):
        raise ValueError(
            f"Policy file not found: {path}. Only a trial that was replaced at least once has one."
        )
    rows = []
    content = Path(path).read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            rows.append(_row(line, f"line {number} of {path}"))
    changes = [Change(iteration, new) for iteration, _, new in rows]
    return rows[0][1] if rows else None, changes


def _row(line: str, place: str) -> tuple[Any, Config, Config]:
    try:
        row = json.loads(line)
    except ValueError:
        row = None
    match row:
        case [_, _, _, int() | float() as iteration, dict() as old, dict() as new]:
            return iteration, old, new
    raise ValueError(
        f"Could not read PBT policy file: {place} is no replacement. Pass a pbt_policy_*.txt "
        "from the directory of the experiment."
    )
