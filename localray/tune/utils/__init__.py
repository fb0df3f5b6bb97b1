"""Helpers for writing and checking trainables."""

from localray.tune.utils.dicts import (
    deep_update,
    flatten_dict,
    merge_dicts,
    unflatten_dict,
    unflattened_lookup,
)
from localray.tune.utils.gpus import wait_for_gpu
from localray.tune.utils.timing import date_str, warn_if_slow
from localray.tune.utils.trainables import diagnose_serialization, validate_save_restore

__all__ = [
    "date_str",
    "deep_update",
    "diagnose_serialization",
    "flatten_dict",
    "merge_dicts",
    "unflatten_dict",
    "unflattened_lookup",
    "validate_save_restore",
    "wait_for_gpu",
    "warn_if_slow",
]
