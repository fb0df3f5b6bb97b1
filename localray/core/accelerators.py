"""The custom resources that Ray hands out as numbered devices, as it does GPUs.

Control books such a device beside the GPUs, under a name like `TPU,0`. No GPU's id has a comma.
"""

from collections.abc import Iterable, Mapping

from localray.core.resources import GPU, UNIT, Amounts

# Each kind, and the variable through which its libraries learn which devices to use.
VARIABLES = {
    "FURIOSA": "FURIOSA_DEVICES",
    "HPU": "HABANA_VISIBLE_MODULES",
    "MBLT": "QBRUNTIME_VISIBLE_DEVICES",
    "MLU": "CN_VISIBLE_DEVICES",
    "NPU": "ASCEND_RT_VISIBLE_DEVICES",
    "RBLN": "RBLN_DEVICES",
    "TPU": "TPU_VISIBLE_CHIPS",
    "TTNPU": "TT_VISIBLE_DEVICES",
    "neuron_cores": "NEURON_RT_VISIBLE_CORES",
}
_MOST_DEVICES = 1024  # A larger amount is surely a program's own use of the name.


def devices_in(resources: Amounts) -> list[str]:
    """Those of a node with these resources, apart from its GPUs."""
    counts = ((kind, amount // UNIT) for kind, amount in resources if kind in VARIABLES)
    return [f"{kind},{n}" for kind, count in counts if count <= _MOST_DEVICES for n in range(count)]


def kind_of(device: str) -> str:
    return device.rpartition(",")[0] or GPU


def ids_by_kind(devices: Iterable[str]) -> dict[str, list[str]]:
    """With a key for every kind, GPUs too."""
    ids: dict[str, list[str]] = {kind: [] for kind in (GPU, *VARIABLES)}
    for device in devices:
        ids[kind_of(device)].append(device.rpartition(",")[2])
    return ids


def worker_variables(devices: Iterable[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Devices are numbered within those that the node's own variable allows."""
    variables = {}
    for kind, ids in ids_by_kind(devices).items():
        if kind != GPU and ids and not is_left_alone(name := VARIABLES[kind], environment):
            allowed = environment.get(name, "").split(",")
            is_listed = name in environment and max(map(int, ids)) < len(allowed)
            variables[name] = ",".join(allowed[int(id)] if is_listed else id for id in ids)
    return variables


def is_left_alone(variable: str, environment: Mapping[str, str]) -> bool:
    return environment.get(f"RAY_EXPERIMENTAL_NOSET_{variable}", "").lower() in ("1", "true")
