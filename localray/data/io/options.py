"""The options that all readers and writers share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import localray
from localray.data.checks import check_count, refuse
from localray.data.compute import Compute
from localray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_REMOTE_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type"),
    *("label_selector", "fallback_strategy", "max_calls", "runtime_env"),
)
_PARQUET_READER = (
    *("coerce_int96_timestamp_unit", "decryption_properties", "read_dictionary"),
    *("thrift_container_size_limit", "thrift_string_size_limit", "page_checksum_verification"),
)


def take_compute(
    options: dict[str, Any],
    concurrency: int | None,
    remote_options: dict[str, Any] | None,
    *,
    is_all: bool = False,
) -> Compute:
    """Removes a task's options from `options`. With `is_all`, there may be no others."""
    taken = {name: options.pop(name) for name in _REMOTE_OPTIONS if name in options}
    if is_all and options:
        raise TypeError(f"This reader has no option {next(iter(options))!r}.")
    given = {name: value for name, value in taken.items() if value is not None}
    return Compute.of(None, None, concurrency, {**(remote_options or {}), **given})


def on_this_node(compute: Compute) -> Compute:
    if not localray.is_initialized():  # The runtime that will start has only this node.
        return compute
    here = NodeAffinitySchedulingStrategy(localray.get_runtime_context().get_node_id(), soft=False)
    return replace(compute, options={**compute.options, "scheduling_strategy": here})


def num_blocks(parallelism: int, override: int | None) -> int | None:
    """`parallelism` is the older name, and -1 leaves the choice open under either."""
    for name, value in (("override_num_blocks", override), ("parallelism", parallelism)):
        if value is not None and value != -1:
            check_count(name, value)
            return value
    return None


def parquet_reader(options: dict[str, Any] | None) -> dict[str, Any]:
    given = dict(options or {})
    refuse("read_parquet", **{k: v for k, v in given.items() if k not in _PARQUET_READER})
    return {name: value for name, value in given.items() if name in _PARQUET_READER}
