"""Finds GPUs without loading a driver or a framework, and shows workers only their own.

A machine without GPUs pays only for looking for a few files. `root` holds `dev`, `proc` and `sys`.
"""

import os
import re
import stat
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec

from localray.core import accelerators
from localray.core.resources import GPU

VISIBLE = "CUDA_VISIBLE_DEVICES"
_HIP_VISIBLE = "HIP_VISIBLE_DEVICES"  # On ROCm this outranks CUDA's variable.
_ROCR_VISIBLE = "ROCR_VISIBLE_DEVICES"  # It applies first, and the other two count within it.

_NO_DEVICE = ("", "-1", "NoDevFiles")  # How people, and Slurm, hide all GPUs.

_PROBE_TIMEOUT = 30  # Seconds. A driver that is not in use takes a few to wake each GPU.
_NO_DEVICES = 6  # The status with which nvidia-smi says that it found none.
_NVIDIA_VENDOR = "10DE:"
_SYSCTL = "/usr/sbin/sysctl"

# By PCI device id. These are the only AMD GPUs that have an accelerator type in Ray.
_AMD_MODELS = {
    0x66A1: "AMD-Instinct-MI50",
    0x6798: "AMD-Radeon-R9-200-HD-7900",
    **dict.fromkeys((0x6799, 0x679A, 0x679B), "AMD-Radeon-HD-7900"),
    0x738C: "AMD-Instinct-MI100",
    0x7408: "AMD-Instinct-MI250X",
    0x740C: "AMD-Instinct-MI250X-MI250",
    0x740F: "AMD-Instinct-MI210",
    0x74A0: "AMD-Instinct-MI300A",
    0x74A1: "AMD-Instinct-MI300X-OAM",
    0x74A2: "AMD-Instinct-MI308X-OAM",
    0x74A5: "AMD-Instinct-MI325X-OAM",
    0x74A9: "AMD-Instinct-MI300X-HF",
    0x75A0: "AMD-Instinct-MI350X-OAM",
    0x75A3: "AMD-Instinct-MI355X-OAM",
}


# Finding


def installed_models(root: str = "/") -> list[str]:
    """The model of each GPU that this process could open, or "" where that is unknown."""
    try:
        if sys.platform == "darwin":
            return _apple_models()
        return _nvidia_models(root) or _amd_models(root)
    except FileNotFoundError:
        return []  # A container that was given no GPU has no nvidia-smi either.
    except OSError as error:
        message = f"This machine's GPUs are not counted. {error} Pass num_gpus to use them anyway."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return []


def accelerator_type(model: str) -> str:
    """As in Ray, `NVIDIA A100-SXM4-40GB` gives `A100`, and `NVIDIA RTX A6000` gives `RTX-A6000`."""
    series = []
    for word in model.split()[1:]:
        capitals = re.split("[^A-Z0-9]", word)[0]
        series.append(capitals)
        if any(map(str.isdigit, capitals)):
            return "-".join(series)
        if capitals != word:
            break
    return "-".join(model.removeprefix("NVIDIA ").split())


def nvidia_smi(*columns: str, timeout: float) -> list[list[str]]:
    """These facts about each NVIDIA GPU. Only the last may hold a comma. Raises OSError."""
    query = f"--query-gpu={','.join(columns)}"
    status, answer = _run(["nvidia-smi", query, "--format=csv,noheader,nounits"], timeout)
    if status == _NO_DEVICES:
        return []
    if status:
        raise ChildProcessError(f"nvidia-smi exited with status {status}: {answer.strip()!r}.")
    rows = (line.split(", ", len(columns) - 1) for line in answer.splitlines())
    return [row for row in rows if len(row) == len(columns)]


def _nvidia_models(root: str) -> list[str]:
    """A container sees all of its host's GPUs in /proc, but only its own in /dev."""
    cards = _describe_each(f"{root}/proc/driver/nvidia/gpus", "information", ":")
    models = [
        card.get("Model", "")
        for card in cards
        if _may_open(f"{root}/dev/nvidia{card.get('Device Minor')}")
    ]
    # WSL has no /proc files, and a headless server has no device files until something has asked.
    if not models and (_has_nvidia_driver(root) or _can_load_nvidia_driver(root)):
        return [name for (name,) in nvidia_smi("name", timeout=_PROBE_TIMEOUT)]
    return models


def _has_nvidia_driver(root: str) -> bool:
    signs = ("proc/driver/nvidia", "dev/nvidiactl", "dev/dxg")
    return any(os.path.exists(f"{root}/{sign}") for sign in signs)


def _can_load_nvidia_driver(root: str) -> bool:
    """NVIDIA's libraries load it with this helper, which hosts without a card may have too."""
    return os.path.exists(f"{root}/usr/bin/nvidia-modprobe") and any(
        device.get("PCI_ID", "").startswith(_NVIDIA_VENDOR)
        for device in _describe_each(f"{root}/sys/bus/pci/devices", "uevent", "=")
    )


def _amd_models(root: str) -> list[str]:
    if not _has_rocm(root):
        return []
    nodes = _describe_each(f"{root}/sys/class/kfd/kfd/topology/nodes", "properties", " ")
    models = [
        _AMD_MODELS.get(int(node.get("device_id", 0)), "")
        for node in nodes  # Processors are nodes too, but have no such device.
        if _may_open(f"{root}/dev/dri/renderD{node.get('drm_render_minor')}")
    ]
    allowed = os.environ.get(_ROCR_VISIBLE)
    return models if allowed is None else models[: len(_devices_in(allowed))]


def _has_rocm(root: str) -> bool:
    """The graphics of an AMD laptop count only with ROCm, or the package that Ray asks: amdsmi."""
    rocm = os.environ.get("ROCM_PATH", f"{root}/opt/rocm")
    return os.path.exists(f"{root}/dev/kfd") and bool(os.path.isdir(rocm) or find_spec("amdsmi"))


def _apple_models() -> list[str]:
    """Apple silicon has one GPU, whose type is that of the chip."""
    if os.uname().machine != "arm64":
        return []
    _, chip = _run([_SYSCTL, "-n", "machdep.cpu.brand_string"], _PROBE_TIMEOUT)
    name = re.search(r"\bM\d+( Pro| Max| Ultra)?", chip)
    return [name[0].replace(" ", "-") if name else ""]


def _may_open(device: str) -> bool:
    """Linux answers this for a cgroup's rules too. Really opening a GPU would wake it, slowly."""
    return os.access(device, os.R_OK | os.W_OK) and stat.S_ISCHR(os.stat(device).st_mode)


def _describe_each(directory: str, name: str, separator: str) -> list[dict[str, str]]:
    """The keys and values in the file of this name, for each device that the directory lists."""
    entries = os.listdir(directory) if os.path.isdir(directory) else []
    devices = []
    for entry in sorted(entries, key=lambda entry: (len(entry), entry)):
        with suppress(OSError), open(f"{directory}/{entry}/{name}") as file:  # It may be forbidden.
            lines = (line.partition(separator) for line in file)
            devices.append({key: value.strip() for key, _, value in lines})
    return devices


def _run(command: list[str], timeout: float) -> tuple[int, str]:
    """`subprocess.run` would wait for ever for a program that is stuck inside a driver."""
    from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

    program = Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, errors="replace")
    assert program.stdout
    try:
        answer, _ = program.communicate(timeout=timeout)
    except TimeoutExpired:
        raise TimeoutError(f"{command[0]} did not answer within {timeout:g} s.") from None
    finally:
        program.kill()
        program.stdout.close()
        with suppress(TimeoutExpired):
            program.wait(1)
    return program.returncode, answer


# Handing out


def choose(wanted: int | None, installed: int, environment: Mapping[str, str]) -> list[str]:
    """The devices of a node. More than are installed may be asked for: those are fake."""
    variable = limiting_variable(environment)
    if variable is None:
        return [str(index) for index in range(installed if wanted is None else wanted)]
    allowed = _devices_in(environment[variable])
    if wanted is None:
        is_partitioned = installed and any(device.startswith("MIG-") for device in allowed)
        return allowed if is_partitioned else allowed[:installed]
    if wanted > len(allowed):  # Fake GPUs may have any names.
        allowed = _devices_in(environment[variable], any_name=True)
    if wanted > len(allowed):
        raise ValueError(
            f"num_gpus is {wanted}, but {variable}={environment[variable]!r} allows only "
            f"{len(allowed)}. Ask for fewer, or change that variable."
        )
    return allowed[:wanted]


def limiting_variable(environment: Mapping[str, str], root: str = "/") -> str | None:
    """The one that names the devices which a node may use, if any does."""
    return next((name for name in _variables(environment, root) if name in environment), None)


def worker_variables(
    devices: Sequence[str], environment: Mapping[str, str], root: str = "/"
) -> dict[str, str]:
    """For the worker that holds these devices, which may be accelerators of any kind."""
    variables = accelerators.worker_variables(devices, environment)
    ids = accelerators.ids_by_kind(devices)[GPU]
    hides_all = environment.get("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "").lower() in ("1", "true")
    names = _variables(environment, root) if ids or hides_all else []
    if names and not accelerators.is_left_alone(names[0], environment):
        variables |= dict.fromkeys(names, ",".join(ids))
    return variables


def _variables(environment: Mapping[str, str], root: str) -> list[str]:
    """Those that choose among this machine's GPUs, with the strongest first."""
    is_amd = (_HIP_VISIBLE in environment or _has_rocm(root)) and not _has_nvidia_driver(root)
    if not is_amd:
        return [VISIBLE]
    return [_HIP_VISIBLE, VISIBLE] if VISIBLE in environment else [_HIP_VISIBLE]


def _devices_in(value: str, *, any_name: bool = False) -> list[str]:
    """CUDA stops at the first bad entry."""
    devices: list[str] = []
    for entry in map(str.strip, value.split(",")):
        is_real = entry.isdigit() or entry.startswith(("GPU-", "MIG-"))
        is_named = any_name and entry not in _NO_DEVICE
        if entry in devices or not (is_real or is_named):
            break
        devices.append(entry)
    return devices
