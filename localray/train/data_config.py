"""Which datasets are split among the workers."""

from __future__ import annotations

import copy
from typing import Any, Literal

from localray.core.text import suggestion
from localray.train.context import Position
from localray.train.errors import refuse_unsupported

TRAIN_DATASET_KEY = "train"


class DataConfig:
    """Each worker gets a share of the `datasets_to_split`, and the whole of the others.

    `execution_options` is one for all datasets, or a dict by name. `enable_shard_locality` has no
    effect.
    """

    # A subclass need not call the constructor.
    _datasets_to_split: Literal["all"] | list[str] = "all"
    _execution_options: Any = None

    def __init__(
        self,
        datasets_to_split: Literal["all"] | list[str] = "all",
        execution_options: Any = None,
        enable_shard_locality: bool = True,
        dataset_checkpoint_configs: Any = None,
    ) -> None:
        if datasets_to_split != "all" and not isinstance(datasets_to_split, list):
            raise TypeError(
                "`datasets_to_split` should be a 'all' or a list of strings of dataset names, but "
                f"got {datasets_to_split!r}."
            )
        remedy = "A shard's state_dict() works without them."
        refuse_unsupported("dataset_checkpoint_configs", dataset_checkpoint_configs, remedy)
        self._datasets_to_split = datasets_to_split
        self._execution_options = execution_options

    def configure(
        self,
        datasets: dict[str, Any],
        world_size: int,
        worker_handles: list[Any] | None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, Any]]:
        """For each rank, a DataIterator by name. Override it to split in another way."""
        shards: list[dict[str, Any]] = [{} for _ in range(world_size)]
        for name, given in datasets.items():
            dataset = self._with_options(name, given)
            if world_size > 1 and self._splits(name):
                iterators = dataset.streaming_split(world_size)
            else:
                iterators = [dataset.iterator()] * world_size
            for own, iterator in zip(shards, iterators, strict=True):
                own[name] = iterator
        return shards

    @staticmethod
    def default_ingest_options() -> Any:
        """A copy of the current DataContext's ExecutionOptions."""
        from localray.data.context import DataContext

        return copy.deepcopy(DataContext.get_current().execution_options)

    def _splits(self, name: str) -> bool:
        return self._datasets_to_split == "all" or name in self._datasets_to_split

    def _with_options(self, name: str, dataset: Any) -> Any:
        options = self._execution_options
        if (options := options.get(name) if isinstance(options, dict) else options) is None:
            return dataset
        dataset = copy.copy(dataset)
        dataset._context = copy.copy(dataset._context)
        dataset._context.execution_options = options
        return dataset


def check_datasets(datasets: dict[str, Any], config: DataConfig) -> None:
    for name, dataset in datasets.items():
        if not (hasattr(dataset, "streaming_split") or callable(dataset)):
            raise ValueError(
                f"The Dataset under '{name}' key is not a `ray.data.Dataset`, but a "
                f"{type(dataset).__name__}. Convert it, such as with ray.data.from_pandas(), or "
                "pass it in train_loop_config."
            )
    named = config._datasets_to_split
    unknown = [name for name in named if name not in datasets] if named != "all" else []
    if unknown and not any(map(config._splits, datasets)) and datasets:
        raise ValueError(
            f"datasets_to_split names {unknown[0]!r}, but the datasets are {sorted(datasets)}. "
            f"{suggestion(unknown[0], datasets)}".strip()
        )


def make_shards(
    datasets: dict[str, Any],
    config: DataConfig,
    size: int,
    handles: list[Any] | None,
    node_ids: list[str] | None,
    launched: Position,
) -> list[dict[str, Any]]:
    """Give each rank its shards. `launched` is the position that torchrun gave this process."""
    if not datasets:
        return [{} for _ in range(size)]
    from localray.train.shards import Shard

    made = {name: each() if callable(each) else each for name, each in datasets.items()}
    # Under torchrun the processes share no runtime, so each cuts out its own share.
    if launched.world_size > 1:
        for name in filter(config._splits, made):
            made[name] = made[name].split(launched.world_size, equal=True)[launched.world_rank]
    world_size = size * launched.world_size
    return [
        {name: Shard(iterator, world_size) for name, iterator in own.items()}
        for own in config.configure(made, size, handles, node_ids)
    ]
