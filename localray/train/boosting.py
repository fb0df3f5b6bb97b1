"""What the trainers of XGBoost and LightGBM share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from localray import train
from localray.training.checks import check_count
from localray.training.reporting import BoostingReporter, Metrics
from localray.util.portability import note_unportable

TRAINING_DATA = "train"
# These modules take most of the time that importing XGBoost or LightGBM takes. They may be missing.
SLOW_IMPORTS = ("pandas", "scipy.sparse", "sklearn.model_selection")

_DEFAULT_ROUNDS = 10


class RankReporter(BoostingReporter):
    """Every rank has the same model, so only the first saves it."""

    def _report_with_model(self, metrics: Metrics, save: Callable[[str], object]) -> None:
        if train.get_context().get_world_rank() == 0:
            super()._report_with_model(metrics, save)
        else:
            self._report(metrics)


def choose_loop(
    own_loop: Callable[..., Any] | None,
    own_config: dict[str, Any] | None,
    standard_loop: Callable[[dict[str, Any]], None],
    datasets: Mapping[str, Any] | None,
    run_config: Any,
    **settings: Any,
) -> tuple[Callable[..., Any], dict[str, Any] | None]:
    """The function to run and its config. Train's first API took `settings` in place of both."""
    given = {name: value for name, value in settings.items() if value is not None}
    if own_loop is not None:
        if given:
            raise TypeError(
                f"With a train_loop_per_worker, the trainer has no use for {', '.join(given)}. "
                "Pass such values in train_loop_config, or leave the function out."
            )
        return own_loop, own_config
    note_unportable("Ray refuses label_column and params in a trainer. Pass a training function.")
    if not ({"label_column", "params"} <= given.keys() and TRAINING_DATA in (datasets or ())):
        raise TypeError(
            "The trainer needs a train_loop_per_worker, or else label_column, params and "
            f"datasets={{{TRAINING_DATA!r}: ...}}."
        )
    saving = getattr(run_config, "checkpoint_config", None) or train.CheckpointConfig()
    config = {
        "num_boost_round": _DEFAULT_ROUNDS,
        "datasets": list(datasets or ()),
        "saving": {
            "frequency": saving.checkpoint_frequency or 0,
            "checkpoint_at_end": saving.checkpoint_at_end is not False,
        },
        **given,
        **(own_config or {}),
    }
    check_count("num_boost_round", config["num_boost_round"], at_least=1)
    return standard_loop, config


def read_shards(config: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """This rank's features and labels from each dataset, for a standard loop."""
    label, shards = config["label_column"], {}
    for name in config["datasets"]:
        frame = train.get_dataset_shard(name).materialize().to_pandas()
        if label not in frame:
            raise KeyError(
                f"label_column is {label!r}, but this rank's {len(frame)} rows of the dataset "
                f"{name!r} have the columns {list(frame)}."
            )
        shards[name] = frame.drop(columns=label), frame[label]
    return shards
