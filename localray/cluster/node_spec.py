"""Turns the arguments that describe a node into its specification, with the defaults."""

import math
import os
import sys
from collections.abc import Mapping
from numbers import Real

from localray.core import gpus, system
from localray.core import resources as res
from localray.core.config import Config
from localray.core.ids import NodeID
from localray.core.labels import ACCELERATOR_TYPE, NODE_ID
from localray.core.text import printable
from localray.protocol.addresses import LOCAL_IP
from localray.protocol.specs import NodeSpec
from localray.transport import directories

_STORE_SHARE = 0.3  # By default, the object store may take this share of the machine's memory.
_ADDRESS_SHARE = 1 / 8  # And this share of `ulimit -v`, since each process maps all of it.
_SMALLEST_STORE = 2**20


def node_spec(
    config: Config,
    *,
    num_cpus: float | None,
    num_gpus: float | None,
    memory: float | None,
    object_store_memory: float | None,
    resources: dict[str, float] | None,
    labels: dict[str, str] | None,
    spill_root: bytes | None,
    memory_limit: int | None = None,
    is_head: bool = True,
    ip: str = LOCAL_IP,
    environment: Mapping[str, str] = os.environ,
) -> NodeSpec:
    given = {"num_cpus": num_cpus, "num_gpus": num_gpus, "_memory": memory}
    for name, amount in {**given, "object_store_memory": object_store_memory}.items():
        if amount is not None:
            res.check_amount(name, amount)
    if resources is not None:
        res.check_custom("resources", resources)
    for name, amount in {"num_cpus": num_cpus, "num_gpus": num_gpus, **(resources or {})}.items():
        if isinstance(amount, Real) and amount % 1:
            raise ValueError(f"A node's {name} must be a whole number, but got {amount}.")
    if not isinstance(labels, dict | None) or not all(
        isinstance(text, str) and printable(text) == text
        for item in (labels or {}).items()
        for text in item
    ):
        raise TypeError(f"labels must be a dict of strings, but got {labels!r}.")

    total = min(system.usable_memory(), memory_limit or sys.maxsize)
    store = _store_capacity(object_store_memory, total)
    models = gpus.installed_models() if num_gpus != 0 else []
    devices = gpus.choose(None if num_gpus is None else int(num_gpus), len(models), environment)
    id, labels = NodeID.from_random(), dict(labels or {})
    labels[NODE_ID] = id.hex()
    if devices and models and models[0]:
        labels.setdefault(ACCELERATOR_TYPE, gpus.accelerator_type(models[0]))
    amounts = {
        res.CPU: system.usable_cpus() if num_cpus is None else num_cpus,
        res.GPU: len(devices),
        res.MEMORY: total - store if memory is None else memory,
        res.STORE_MEMORY: store,
        f"accelerator_type:{labels.get(ACCELERATOR_TYPE)}": int(ACCELERATOR_TYPE in labels),
        f"node:{ip}": 1,
        "node:__internal_head__": int(is_head),
        **(resources or {}),
    }
    if config.object_spilling_directory:
        spill_root = directories.writable(
            "object_spilling_directory", config.object_spilling_directory
        )
    spill_root = spill_root or directories.temp_root()
    return NodeSpec(id.binary(), res.to_fixed(amounts), devices, labels, store, spill_root, ip)


def _store_capacity(wanted: float | None, memory: int) -> int:
    address_space = system.address_space() or math.inf
    if wanted is None:
        return int(min(memory * _STORE_SHARE, address_space * _ADDRESS_SHARE))
    if memory >= wanted >= address_space:
        raise ValueError(
            f"object_store_memory is {wanted:,}, but each process maps the whole store, and "
            f"`ulimit -v` allows it {address_space:,} bytes. Ask for less, or raise that limit."
        )
    if not _SMALLEST_STORE <= wanted <= memory:
        raise ValueError(
            f"object_store_memory is in bytes, and must be from {_SMALLEST_STORE:,} to this "
            f"machine's {memory:,}, but got {wanted:,}."
        )
    return int(wanted)
