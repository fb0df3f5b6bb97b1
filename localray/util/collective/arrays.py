"""Turns users' arrays into flat buffers. It needs torch only for what torch has made."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from localray.util.collective.calls import dtype_name


def checked(name: str, tensor: Any, *, is_written: bool) -> Any:
    """A numpy array or a torch tensor that shares the argument's memory."""
    if isinstance(tensor, np.ndarray):
        if is_written and not tensor.flags.writeable:
            raise ValueError(
                f"{name} is read-only, as arrays from get() and in arguments are, but the result "
                "is written into it. Pass a copy, made with its .copy()."
            )
        return tensor if type(tensor) is np.ndarray else np.asarray(tensor)
    if (torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor):
        if tensor.layout is not torch.strided:
            raise TypeError(f"{name} is sparse. Convert it with its .to_dense().")
        return tensor.detach()
    if hasattr(tensor, "__cuda_array_interface__"):  # That of CuPy, for one.
        return importlib.import_module("torch").from_dlpack(tensor)
    raise RuntimeError(
        f"Unrecognized tensor type {type(tensor).__name__!r} for {name}. Pass a numpy array, a "
        "torch tensor or a CuPy array."
    )


def checked_list(tensors: Any, size: int, like: Any, *, is_written: bool) -> list[Any]:
    """A list with an array for each rank, each of the type and size of `like`."""
    if not isinstance(tensors, list | tuple):
        raise RuntimeError(f"tensor_list must be a list, but is a {type(tensors).__name__}.")
    if len(tensors) != size:
        raise RuntimeError(
            f"tensor_list must have an array for each of the {size} ranks, but has {len(tensors)}."
        )
    arrays = [checked(f"tensor_list[{n}]", t, is_written=is_written) for n, t in enumerate(tensors)]
    for index, array in enumerate(arrays):
        same_type = array.dtype is like.dtype or dtype_name(array.dtype) == dtype_name(like.dtype)
        if not same_type or array.nbytes != like.nbytes:
            raise RuntimeError(
                f"tensor_list[{index}] is {_summary(array)}, but tensor is {_summary(like)}. They "
                "must have the same type and size."
            )
    return arrays


def _summary(array: Any) -> str:
    return f"{dtype_name(array.dtype)} {tuple(array.shape)}"


def in_host_memory(array: Any) -> tuple[np.ndarray, bool]:
    """A flat numpy array with these values, and whether it had to be a copy."""
    if isinstance(array, np.ndarray):
        if array.flags.c_contiguous and array.dtype.isnative:
            return array.ravel(), False
        return array.astype(array.dtype.newbyteorder("="), order="C").ravel(), True
    tensor = array.cpu().resolve_conj().resolve_neg().contiguous()
    try:
        values = tensor.numpy()
    except TypeError:  # numpy lacks bfloat16 and float8, and so holds their bits as integers.
        torch = sys.modules["torch"]
        values = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
    return values.ravel(), tensor is not array


def write_back(array: Any, buffer: Any) -> None:
    """Put the results into an array whose buffer was a copy."""
    if isinstance(array, np.ndarray):
        values = buffer if isinstance(buffer, np.ndarray) else buffer.cpu().numpy()
        array[...] = values.reshape(array.shape)
    else:
        array.copy_(sys.modules["torch"].as_tensor(buffer).view(array.dtype).view(array.shape))


def pieces(buffers: Sequence[Any], most_bytes: int) -> Iterable[Sequence[Any]]:
    """Cut buffers of equal size at the same places. Even empty ones give a piece."""
    if buffers[0].nbytes <= most_bytes:
        return (buffers,)
    count, step = len(buffers[0]), max(most_bytes // buffers[0].itemsize, 1)
    return ([buffer[at : at + step] for buffer in buffers] for at in range(0, count, step))
