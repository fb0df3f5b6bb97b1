"""Says at the end of a run what to install for the tests that were skipped."""

import re
import sys

import pytest

# A pattern in the reason for a skip, and the remedy. The packages are those of Debian and Ubuntu.
REMEDIES = {
    "network namespaces": "ip and tc, and running as root: apt-get install iproute2",
    "OpenSSH": "ssh: apt-get install openssh-client openssh-server",
    "Slurm": "Slurm: apt-get install slurmctld slurmd slurm-client munge",
    "Chromium": "Chromium: apt-get install chromium",
    "PostgreSQL": "PostgreSQL: apt-get install postgresql",
    "Prometheus": "Prometheus: apt-get install prometheus",
    "setpriv": "setpriv, and running as root: apt-get install util-linux",
    "a second user|private mounts": "root: run the tests as that user",
    "torch": "torch: {pip} torch, from PyTorch's index of CPU builds if you have no GPU",
    r"moto\b": "an S3 server: {pip} 'moto[server]'",
    r"Python has no test\.": "CPython's own tests: apt-get install libpython3-testsuite",
    r"could not import '(\w+)": r"\1: {pip} \1",
    r"module '(\w+)' has __version__": r"a newer \1: {pip} --upgrade \1",
}


@pytest.hookimpl(wrapper=True, tryfirst=True)  # So that this follows pytest's own summary.
def pytest_terminal_summary(terminalreporter):
    result = yield
    # xdist brings its workers' reports here. The last part of a skip's `longrepr` is its reason.
    reasons = [report.longrepr[-1] for report in terminalreporter.stats.get("skipped", [])]
    if remedies := sorted(set(filter(None, map(remedy, reasons)))):
        terminalreporter.section("the skipped tests need")
        for line in remedies:
            terminalreporter.line(line)
    return result


def remedy(reason):
    for pattern, advice in REMEDIES.items():
        if found := re.search(pattern, reason):
            return found.expand(advice).format(pip=f"{sys.executable} -m pip install")
    return None
