"""Turns batches into torch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from localray.core.optional import require


def collator(
    dtypes: Any, device: Any, collate_fn: Callable[[Any], Any] | None, pin_memory: bool
) -> Callable[[Any], Any]:
    """The function from a batch of NumPy arrays to what the loop gets."""
    torch = require("torch", "iter_torch_batches()")
    if collate_fn is not None and dtypes is not None:
        raise ValueError("collate_fn cannot be used with dtypes. Set the types in collate_fn.")
    target = None if device == "auto" else device

    def convert(name: str, array: Any) -> Any:
        dtype = dtypes.get(name) if isinstance(dtypes, Mapping) else dtypes
        try:
            if array.dtype == object:
                array = np.stack([np.asarray(each) for each in array])
            return torch.as_tensor(array, dtype=dtype)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"The column {name!r} cannot become a tensor, which needs numbers of one shape "
                f"({error}). Drop it, or give a collate_fn."
            ) from None

    def place(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.pin_memory() if pin_memory else value
            return value if target is None else value.to(target, non_blocking=pin_memory)
        if type(value) is dict:
            return {name: place(each) for name, each in value.items()}
        return type(value)(map(place, value)) if type(value) in (list, tuple) else value

    def collate(batch: Any) -> Any:
        if collate_fn:
            made = collate_fn(batch)
        else:
            made = {name: convert(name, array) for name, array in batch.items()}
        return place(made) if pin_memory or target is not None else made

    return collate
