"""A real Slurm on a lab's hosts, with a configuration and a key of its own. It uses no cgroups."""

import os
import shutil
from unittest import SkipTest

from tests.hosts.lab import MARK, need_namespaces
from tests.support import wait_until

_PATH = f"{os.environ['PATH']}:/usr/sbin"

_CONFIG = """
ClusterName=lab
SlurmctldHost=login({login.ip})
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={login.temp}
SlurmctldPidFile={login.temp}/slurmctld.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdSpoolDir={root}/%n
SlurmdPidFile={root}/%n/slurmd.pid
SlurmdLogFile={directory}/slurmd-%n.log
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/linuxproc
TaskProlog={directory}/prolog
MailProg=/bin/true
GresTypes=gpu
NodeName=DEFAULT Gres=gpu:2 RealMemory=4096
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""
# A job inherits the submitter's variables, but each host has a temp directory of its own.
_PROLOG = """#!/bin/sh
for name in RAY_TMPDIR {mark}; do echo "export $name={root}/$SLURMD_NODENAME"; done
"""


def start_slurm(lab, directory, cpus):
    """Takes the CPUs of each host by name. Returns a login host, and those hosts."""
    if not all(shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd")):
        raise SkipTest("needs Slurm")
    need_namespaces()
    login, hosts = lab.host("login"), [lab.host(name) for name in cpus]
    nodes = "\n".join(f"NodeName={h.name} NodeAddr={h.ip} CPUs={cpus[h.name]}" for h in hosts)
    facts = {"login": login, "directory": directory, "root": lab.root}
    (directory / "slurm.conf").write_text(_CONFIG.format(nodes=nodes, **facts))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would call systemd.
    for number, device in enumerate(("/dev/zero", "/dev/full")):  # Each host's two "GPUs".
        (directory / f"nvidia{number}").symlink_to(device)
    (directory / "gres.conf").write_text(f"Name=gpu File={directory}/nvidia[0-1]\n")
    (directory / "prolog").write_text(_PROLOG.format(mark=MARK, **facts))
    (directory / "prolog").chmod(0o700)
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "munge.key").chmod(0o600)

    config = login.variables["SLURM_CONF"] = str(directory / "slurm.conf")
    daemon = f"env -i PATH='{_PATH}' SLURM_CONF={config}"
    files = " ".join(
        f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "log", "pid", "seed")
    )
    login.shell(f"{daemon} munged --force --socket={directory}/munge.socket {files}")
    login.shell(f"{daemon} slurmctld")
    for host in hosts:
        host.shell(f"{daemon} slurmd")
    states = ("sinfo", "--noheader", "--Node", "--format=%t")
    wait_until(
        lambda: login.run(*states).split() == ["idle"] * len(hosts), "Slurm's hosts are idle"
    )
    return login, hosts
