"""Finds NVIDIA GPUs without loading a driver or a framework, and shows workers only their own."""

import os
from collections.abc import Mapping, Sequence

from localray.core import system

VISIBLE = "CUDA_VISIBLE_DEVICES"

_PROBE_TIMEOUT = 3


def installed_models(root: str = "/") -> list[str]:
    """The model of each GPU that this process could open. `root` holds `proc` and `dev`."""
    models = system.nvidia_models(root)
    has_driver = any(os.path.exists(f"{root}/dev/{name}") for name in ("nvidiactl", "dxg"))
    return _ask_nvidia_smi() if has_driver and not models else models  # WSL and some sandboxes.


def accelerator_type(model: str) -> str:
    """`NVIDIA A100-SXM4-40GB` gives `A100`."""
    words = model.replace("-", " ").split()
    return next((word for word in words if word not in ("NVIDIA", "Tesla")), "")


def visible(environment: Mapping[str, str]) -> list[str] | None:
    """The devices that the variable allows, if it is set. CUDA stops at the first bad entry."""
    if VISIBLE not in environment:
        return None
    devices: list[str] = []
    for entry in map(str.strip, environment[VISIBLE].split(",")):
        if entry in devices or not (entry.isdigit() or entry.startswith(("GPU-", "MIG-"))):
            break
        devices.append(entry)
    return devices


def choose(wanted: int | None, installed: int, environment: Mapping[str, str]) -> list[str]:
    """The devices of a node. More than are installed may be asked for: those are fake."""
    allowed = visible(environment)
    if allowed is None:
        return [str(index) for index in range(installed if wanted is None else wanted)]
    if wanted is None:
        is_partitioned = installed and any(device.startswith("MIG-") for device in allowed)
        return allowed if is_partitioned else allowed[:installed]
    if wanted > len(allowed):
        raise ValueError(
            f"num_gpus is {wanted}, but {VISIBLE}={environment[VISIBLE]!r} allows only "
            f"{len(allowed)}. Ask for fewer, or change that variable."
        )
    return allowed[:wanted]


def worker_variables(devices: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    def is_on(name: str) -> bool:
        return environment.get(name, "").lower() in ("1", "true")

    if is_on(f"RAY_EXPERIMENTAL_NOSET_{VISIBLE}"):
        return {}
    if devices or is_on("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"):
        return {VISIBLE: ",".join(devices)}
    return {}


def _ask_nvidia_smi() -> list[str]:
    import subprocess

    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, timeout=_PROBE_TIMEOUT, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.decode(errors="replace").splitlines()
