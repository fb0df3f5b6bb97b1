"""GPUs are found as their drivers would find them. The machines here are directories."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from localray.core import gpus
from localray.util import accelerators

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))


class Machine:
    def __init__(self, path):
        self.path, self.root = path, str(path)

    def write(self, name, text=""):
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def add_device(self, name):
        (file := self.write(f"dev/{name}")).unlink()
        file.symlink_to(os.devnull)

    def add_nvidia_cards(self, *models):
        for minor, model in enumerate(models):
            facts = f"Model: \t\t {model}\nIRQ: 9\nDevice Minor: \t {minor}\n"
            self.write(f"proc/driver/nvidia/gpus/0000:0{minor}:00.0/information", facts)

    def add_amd_cards(self, *ids):
        self.add_device("kfd")
        for node, id in enumerate((0, *ids), 8):  # The first is the processor.
            facts = f"device_id {id}\ndrm_render_minor {id and 128 + node}\n"
            self.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", facts)
            self.add_device(f"dri/renderD{128 + node}")

    def add_nvidia_smi(self, script):
        self.write("bin/nvidia-smi", f"#!/bin/sh\n{script}\n").chmod(0o700)

    def models(self):
        return gpus.installed_models(self.root)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "platform", "linux")
    for name in (ROCR, "ROCM_PATH"):
        monkeypatch.delenv(name, raising=False)
    return Machine(tmp_path)


def test_a_machine_without_gpus_runs_no_program(machine, monkeypatch):
    machine.write("usr/bin/nvidia-modprobe")
    machine.write("sys/bus/pci/devices/0000:00:02.0/uevent", "PCI_ID=8086:46A6\n")
    monkeypatch.delattr(subprocess, "Popen")

    assert machine.models() == []


def test_a_container_counts_only_its_own_devices(machine):
    machine.add_nvidia_cards("Tesla T4", "NVIDIA L4", "NVIDIA H100 PCIe")
    assert machine.models() == []

    machine.add_device("nvidia0")
    machine.add_device("nvidia2")
    assert machine.models() == ["Tesla T4", "NVIDIA H100 PCIe"]


def test_a_device_that_a_cgroup_forbids_is_not_counted(machine, monkeypatch):
    machine.add_nvidia_cards("Tesla T4")
    machine.add_device("nvidia0")
    machine.add_nvidia_smi("echo No devices were found; exit 6")
    monkeypatch.setattr(os, "access", lambda path, mode, **_: mode == os.F_OK)

    assert machine.models() == []


@pytest.mark.parametrize(
    "files",
    [
        {"dev/dxg": ""},
        {"proc/driver/nvidia/gpus/0000:01:00.0/information": "Device Minor: 0"},
        {"usr/bin/nvidia-modprobe": "", "sys/bus/pci/devices/1/uevent": "PCI_ID=10DE:27B8"},
    ],
    ids=["WSL", "no device files yet", "no driver loaded yet"],
)
def test_nvidia_smi_is_asked_where_files_do_not_tell(machine, files):
    for name, text in files.items():
        machine.write(name, text)
    machine.add_nvidia_smi("echo NVIDIA L4; echo 'Big, Fast'")

    assert machine.models() == ["NVIDIA L4", "Big, Fast"]


@pytest.mark.parametrize(
    ("script", "timeout", "cause"),
    [
        ("exec /bin/sleep 1000", 0.1, "did not answer within 0.1 s"),
        ("echo version mismatch; exit 18", 30, "status 18: 'version mismatch'"),
    ],
)
def test_gpus_that_cannot_be_counted_are_not_missed_in_silence(
    machine, monkeypatch, script, timeout, cause
):
    machine.add_device("nvidiactl")
    machine.add_nvidia_smi(script)
    monkeypatch.setattr(gpus, "_PROBE_TIMEOUT", timeout)

    with pytest.warns(RuntimeWarning, match=f"{cause}. Pass num_gpus"):
        assert machine.models() == []


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Tesla P100-PCIE-16GB", accelerators.NVIDIA_TESLA_P100),
        ("NVIDIA A10G", accelerators.NVIDIA_TESLA_A10G),
        ("NVIDIA H200 NVL", accelerators.NVIDIA_H200),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", accelerators.NVIDIA_RTX_PRO_6000),
        ("NVIDIA RTX A4000", "RTX-A4000"),
        ("Quadro RTX 5000", "RTX-5000"),
        ("NVIDIA GeForce RTX 3080 Ti", "GeForce-RTX-3080-Ti"),
        ("NVIDIA TITAN V", "TITAN-V"),
        ("GRID V100DX-16Q", "V100DX"),
        ("Tesla K40m", "K40"),
        ("AMD-Instinct-MI210", accelerators.AMD_INSTINCT_MI210),
        ("M2-Max", accelerators.APPLE_M2_MAX),
    ],
)
def test_accelerator_types_are_rays(model, expected):
    assert gpus.accelerator_type(model) == expected


def test_amd_gpus_count_once_rocm_is_installed(machine, monkeypatch):
    machine.add_amd_cards(0x740F, 0x1234, 0x74A1)
    assert machine.models() == []

    machine.write("opt/rocm/version")
    known = [accelerators.AMD_INSTINCT_MI210, "", accelerators.AMD_INSTINCT_MI300x]
    assert machine.models() == known
    monkeypatch.setenv(ROCR, "0,1")
    assert machine.models() == known[:2]


def test_the_make_of_the_gpus_decides_which_variables_apply(machine):
    def variables(environment):
        limit = gpus.limiting_variable(environment, machine.root)
        return limit, gpus.worker_variables(["1"], environment, machine.root)

    machine.add_amd_cards(0x740F)
    machine.write("opt/rocm/version")
    assert variables({}) == (None, {HIP: "1"})
    assert variables({CUDA: "0,1"}) == (CUDA, {HIP: "1", CUDA: "1"})
    assert variables({CUDA: "0,1", HIP: "1"}) == (HIP, {HIP: "1", CUDA: "1"})
    assert variables({f"RAY_EXPERIMENTAL_NOSET_{HIP}": "1"}) == (None, {})

    machine.add_nvidia_cards("Tesla T4")
    assert variables({HIP: ""}) == (None, {CUDA: "1"})


@pytest.mark.parametrize(
    ("processor", "chip", "models"),
    [("arm64", "Apple M3 Pro", ["M3-Pro"]), ("arm64", "Apple M1", ["M1"]), ("x86_64", "Intel", [])],
)
def test_apple_silicon_is_one_gpu(machine, monkeypatch, processor, chip, models):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine=processor))
    monkeypatch.setattr(gpus, "_SYSCTL", str(machine.write("sysctl", f"#!/bin/sh\necho {chip}")))
    (machine.path / "sysctl").chmod(0o700)

    assert machine.models() == models
