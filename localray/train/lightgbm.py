"""Trains one LightGBM model on the data of several workers."""

from __future__ import annotations

import socket
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from localray import train
from localray.core.optional import require
from localray.train import boosting
from localray.train.backend import Backend, BackendConfig, WorkerGroup
from localray.train.collective import broadcast_from_rank_zero
from localray.train.data_parallel_trainer import DataParallelTrainer
from localray.train.network import check_connections
from localray.training import session
from localray.training.checkpoint import Checkpoint
from localray.tune.integration.lightgbm import TuneReportCheckpointCallback
from localray.util import get_node_ip_address
from localray.util.portability import note_unportable

__all__ = [
    "LightGBMConfig",
    "LightGBMTrainer",
    "RayTrainReportCallback",
    "get_network_params",
    "normalize_pandas_for_lightgbm",
]

_lightgbm = require("lightgbm", "LightGBMTrainer")

_NAMES_OF_TREE_LEARNER = ("tree_learner", "tree", "tree_type", "tree_learner_type")


class RayTrainReportCallback(boosting.RankReporter, TuneReportCheckpointCallback):
    """Reports each round's evaluation, under names such as "valid-l2".

    `metrics` lists those to report, or maps new names to them, and `results_postprocessing_fn` may
    then change the dict. Rank 0 saves the model as `filename` every `frequency` rounds and, with
    `checkpoint_at_end`, in the last planned round. `get_model` loads it from a checkpoint.
    """

    def __call__(self, env: Any) -> None:
        """LightGBM calls this after each round."""
        is_distributed = _is_distributed(env.params)
        if env.iteration == env.begin_iteration and not is_distributed:
            _warn_of_separate_models()
        super().__call__(env)
        if is_distributed and train.get_context().get_world_size() > 1:
            # Early stopping runs next. A rank that stopped by its own shard's scores would leave
            # the others in a loop that LightGBM never ends.
            scores = broadcast_from_rank_zero(env.evaluation_result_list)
            if scores and len(scores) == len(env.evaluation_result_list or ()):
                env.evaluation_result_list[:] = scores


@dataclass
class LightGBMConfig(BackendConfig):
    """Gives each worker a port, and the addresses of the others. It has no settings."""

    @property
    def backend_cls(self) -> type[Backend]:
        """The Backend that gives each gang its ports and addresses."""
        return _LightGBMBackend


class LightGBMTrainer(DataParallelTrainer):
    """Runs a function on each worker, in which `lightgbm.train` can use the data of all of them.

    For that, its parameters need a parallel `tree_learner` and those of `get_network_params()`.

    Without a function, it trains for `num_boost_round` rounds with `params`, to predict
    `label_column` of the dataset "train", and evaluates every dataset.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any] | None = None,
        *,
        train_loop_config: dict[str, Any] | None = None,
        lightgbm_config: LightGBMConfig | None = None,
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
            backend_config=lightgbm_config or LightGBMConfig(),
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


def get_network_params() -> dict[str, Any]:
    """The parameters through which LightGBM finds the other workers. Empty outside its trainer."""
    network = _networks.get(current) if (current := session.current()) else None
    if network is None:
        return {}
    network.reservation.close()
    return {
        "num_machines": len(network.machines),
        "local_listen_port": network.port,
        "machines": ",".join(network.machines),
    }


def normalize_pandas_for_lightgbm(df: Any) -> Any:
    """The DataFrame with pandas' nullable types in place of Arrow's, which LightGBM refuses."""
    import numpy
    import pandas

    def nullable(dtype: Any) -> Any:
        plain = numpy.float32 if dtype.numpy_dtype == numpy.float16 else dtype.numpy_dtype
        return pandas.array(numpy.empty(0, plain)).dtype

    arrow = {name: t for name, t in df.dtypes.items() if isinstance(t, pandas.ArrowDtype)}
    numbers = {name: nullable(t) for name, t in arrow.items() if t.numpy_dtype.kind in "biuf"}
    return df.astype(numbers) if numbers else df


class _Network:
    """A worker's port, and the addresses of its peers.

    LightGBM binds the port only when it trains. Until then, a socket keeps other programs from
    taking it.
    """

    def __init__(self) -> None:
        self.reservation = socket.socket()
        self.reservation.bind(("", 0))
        self.port = self.reservation.getsockname()[1]
        self.machines: list[str] = []


_networks: WeakKeyDictionary[Any, _Network] = WeakKeyDictionary()  # By the rank's session.


class _LightGBMBackend(Backend):
    _preloaded_modules = boosting.SLOW_IMPORTS

    def on_start(self, worker_group: WorkerGroup, backend_config: BackendConfig) -> None:
        check_connections(worker_group)
        worker_group.execute(_introduce, worker_group.execute(_reserve_address))


def _reserve_address() -> str:
    network = _networks[session.current()] = _Network()
    return f"{get_node_ip_address()}:{network.port}"


def _introduce(machines: list[str]) -> None:
    _networks[session.current()].machines = machines


def _is_distributed(params: dict[str, Any]) -> bool:
    learner = next((params[name] for name in _NAMES_OF_TREE_LEARNER if name in params), "serial")
    return bool(learner != "serial" and "machines" in params)


def _warn_of_separate_models() -> None:
    context = train.get_context()
    if context.get_world_size() > 1 and context.get_world_rank() == 0:
        warnings.warn(
            "Each worker is training a model of its own, on its own data. For one model, add "
            "tree_learner='data_parallel' and **get_network_params() to LightGBM's parameters.",
            stacklevel=1,
        )


def _standard_loop(config: dict[str, Any]) -> None:
    checkpoint = train.get_checkpoint()
    model = LightGBMTrainer.get_model(checkpoint) if checkpoint else None
    rounds = config["num_boost_round"] - (model.current_iteration() if model else 0)
    if rounds <= 0:
        return
    datasets = {
        name: _lightgbm.Dataset(normalize_pandas_for_lightgbm(features), labels)
        for name, (features, labels) in boosting.read_shards(config).items()
    }
    _lightgbm.train(
        {"tree_learner": "data", "pre_partition": True, **config["params"], **get_network_params()},
        datasets[boosting.TRAINING_DATA],
        rounds,
        valid_sets=list(datasets.values()),
        valid_names=list(datasets),
        init_model=model,
        callbacks=[RayTrainReportCallback(**config["saving"])],
    )
