"""Trains one XGBoost model on the data of several workers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from localray import train
from localray.core.optional import require
from localray.train import boosting
from localray.train.backend import Backend, BackendConfig, WorkerGroup
from localray.train.collective import broadcast_from_rank_zero
from localray.train.data_parallel_trainer import DataParallelTrainer
from localray.train.network import check_connections
from localray.training.checkpoint import Checkpoint
from localray.tune.integration.xgboost import TuneReportCheckpointCallback
from localray.util import get_node_ip_address
from localray.util.portability import note_unportable

__all__ = ["RayTrainReportCallback", "XGBoostConfig", "XGBoostTrainer"]

_xgboost = require("xgboost", "XGBoostTrainer")

# Rank 0 keeps the tracker after its own function has returned, because other ranks may still need
# it.
_tracker: Any = None


class RayTrainReportCallback(boosting.RankReporter, TuneReportCheckpointCallback):
    """Reports each round's evaluation, under names such as "valid-logloss".

    `metrics` lists those to report, or maps new names to them, and `results_postprocessing_fn` may
    then change the dict. Rank 0 saves the model as `filename` every `frequency` rounds and, with
    `checkpoint_at_end`, after the last. `get_model` loads it from a checkpoint.
    """


@dataclass
class XGBoostConfig(BackendConfig):
    """How XGBoost's workers communicate. The one choice is "rabit"."""

    xgboost_communicator: str = "rabit"

    def __post_init__(self) -> None:
        if self.xgboost_communicator != "rabit":
            raise ValueError(
                f"xgboost_communicator must be 'rabit', but got {self.xgboost_communicator!r}."
            )

    @property
    def backend_cls(self) -> type[Backend]:
        """What checks that the workers can reach each other."""
        return _XGBoostBackend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Makes `xgboost.train` distributed, within the training function."""
        return _communicator


class XGBoostTrainer(DataParallelTrainer):
    """Runs a function on each worker, in which `xgboost.train` uses the data of all of them.

    Without a function, it trains for `num_boost_round` rounds with `params`, to predict
    `label_column` of the dataset "train", and evaluates every dataset.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any] | None = None,
        *,
        train_loop_config: dict[str, Any] | None = None,
        xgboost_config: XGBoostConfig | None = None,
        scaling_config: Any = None,
        run_config: Any = None,
        datasets: dict[str, Any] | None = None,
        dataset_config: Any = None,
        validation_config: Any = None,
        metadata: dict[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
        label_column: str | None = None,
        params: dict[str, Any] | None = None,
        num_boost_round: int | None = None,
    ) -> None:
        settings = {
            "label_column": label_column,
            "params": params,
            "num_boost_round": num_boost_round,
        }
        loop, config = boosting.choose_loop(
            train_loop_per_worker,
            train_loop_config,
            _standard_loop,
            datasets,
            run_config,
            **settings,
        )
        super().__init__(
            loop,
            train_loop_config=config,
            backend_config=xgboost_config or XGBoostConfig(),
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            validation_config=validation_config,
            metadata=metadata,
            resume_from_checkpoint=resume_from_checkpoint,
        )

    @property
    def _follows_checkpoint_frequency(self) -> bool:  # type: ignore[override]
        return self.train_loop_per_worker is _standard_loop

    @classmethod
    def get_model(cls, checkpoint: Checkpoint) -> Any:
        """The `Booster` in a checkpoint of `RayTrainReportCallback`."""
        note_unportable("Ray refuses a trainer's get_model. Use RayTrainReportCallback.get_model.")
        return RayTrainReportCallback.get_model(checkpoint)


class _XGBoostBackend(Backend):
    _preloaded_modules = boosting.SLOW_IMPORTS

    def on_start(self, worker_group: WorkerGroup, backend_config: BackendConfig) -> None:
        check_connections(worker_group)


@contextlib.contextmanager
def _communicator() -> Iterator[None]:
    global _tracker
    context = train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if size == 1:
        yield
        return
    if rank == 0:
        _tracker = _xgboost.RabitTracker(size, get_node_ip_address(), sortby="task")
        _tracker.start()
    arguments: Any = broadcast_from_rank_zero(_tracker.worker_args() if rank == 0 else None)
    # The tracker numbers the ranks by sorting these ids as text.
    communicator = _xgboost.collective.CommunicatorContext(**arguments, dmlc_task_id=f"{rank:08}")
    communicator.__enter__()
    yield
    # After an error the connections stay open, or the peers' errors could outrun the true one.
    communicator.__exit__(None, None, None)


def _standard_loop(config: dict[str, Any]) -> None:
    checkpoint = train.get_checkpoint()
    model = XGBoostTrainer.get_model(checkpoint) if checkpoint else None
    matrices = {
        name: _xgboost.DMatrix(features, labels, enable_categorical=True)
        for name, (features, labels) in boosting.read_shards(config).items()
    }
    _xgboost.train(
        config["params"],
        matrices[boosting.TRAINING_DATA],
        config["num_boost_round"] - (model.num_boosted_rounds() if model is not None else 0),
        evals=[(matrix, name) for name, matrix in matrices.items()],
        verbose_eval=False,
        xgb_model=model,
        callbacks=[RayTrainReportCallback(**config["saving"])],
    )
