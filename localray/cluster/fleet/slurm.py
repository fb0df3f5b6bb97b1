"""Reaches the hosts of a Slurm allocation, with one step for each."""

import os
import re
import subprocess
import sys
from functools import partial
from typing import NamedTuple

from localray.cluster.fleet.links import BOOT, FleetError, Link
from localray.transport import tokens

REMEDY = "Run this from an environment that all of the allocation's hosts share."

_MEMORY_PER_GPU = "MemPerTres=(?:gres.)?gpu[:=]"
_LEAST_MEMORY = 2**26  # Slurm takes a host whose memory is not configured to have 1 MiB.

# srun takes these as options. They describe the whole job or its tasks, and do not fit a step that
# is one task on one host.
_JOB_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|CPUS_PER_\w+|TRES_PER_TASK|GPUS|GPUS_PER_\w+|GPU_BIND)"
)


class Share(NamedTuple):
    """What the job has on one host."""

    host: str
    cpus: int
    gpus: int | None  # None if Slurm does not count them.
    memory: int | None  # In bytes. None if the job named no amount.

    def shape(self) -> dict[str, int | None]:
        """What its node may offer. Without cgroups, nothing else keeps the node within that."""
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "memory_limit": self.memory}


def allocation(timeout: float) -> list[Share]:
    id, names, counts = (
        os.environ.get(f"SLURM_JOB_{name}") for name in ("ID", "NODELIST", "CPUS_PER_NODE")
    )
    if not (id and names and counts):
        raise FleetError(
            "This is not inside a Slurm allocation. Put the command in a script for `sbatch`, or "
            "run it under `salloc`."
        )
    # Under `srun --pty`, only the first task has the terminal, and the shells of the others end.
    has_terminal = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID", "0") == "0"
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not has_terminal:
        raise FleetError("Each task of this step would start a cluster. Run it without `srun`.")
    show = partial(_show, timeout)
    job = own_job(id, show("job", "--details", id))
    granted: dict[str, int | None] = dict.fromkeys(unmanaged_hosts(show("node", names)))
    for group, count in count_gpus(job).items():
        granted |= dict.fromkeys(show("hostnames", group).split(), count)
    shares = []
    for host, cpus in zip(show("hostnames", names).split(), expand_counts(counts), strict=False):
        gpus = granted.get(host, 0)
        shares.append(Share(host, cpus, gpus, _memory(job, cpus, gpus or 0)))
    return shares


def own_job(id: str, details: str) -> str:
    """`details` may cover all the jobs of an array."""
    jobs = re.split(r"(?m)^(?=JobId=)", details)
    return "".join(job for job in jobs if job.startswith(f"JobId={id} "))


def unmanaged_hosts(details: str) -> list[str]:
    """Those on which Slurm knows of no GPU, so that a job could not have asked for one."""
    hosts = re.findall(r"(?ms)^NodeName=(\S+).*?^ +Gres=(\S*)", details)
    return [name for name, resources in hosts if "gpu" not in resources]


def count_gpus(job: str) -> dict[str, int | None]:
    """By group of hosts. None stands for what is no number of whole GPUs, such as a shard."""
    return {
        group: sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)\(", granted))) or None
        for group, granted in re.findall(r"(?m)^ +Nodes=(\S+) .*GRES\w*=(\S*)", job)
        if re.search(r"\b(gpu|mps|shard)\b", granted)
    }


def _memory(job: str, cpus: int, gpus: int) -> int | None:
    """The variables would not do: a job that `srun` itself submitted has none for its memory."""
    amounts = [
        float(found[1]) * 1024 ** "MGTP".index(found[2] or "M") * 2**20 * times
        for key, times in (("MinMemoryNode=", 1), ("MinMemoryCPU=", cpus), (_MEMORY_PER_GPU, gpus))
        if (found := re.search(rf"\b{key}([\d.]+)([MGTP]?)(?!\S)", job))
    ]
    return next((int(amount) for amount in amounts if amount >= _LEAST_MEMORY), None)


def expand_counts(text: str) -> list[int]:
    """`72(x2),36` means 72, 72 and 36."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def provide_token() -> None:
    """Put the token where each host can read it, since Slurm does not encrypt a step's stdin."""
    tokens.load_or_create()
    if not (os.environ.get(tokens.VARIABLE) or os.path.isfile(tokens.path())):
        raise FleetError(f"Other hosts cannot read {tokens.path()}. Keep the token in a file.")


def link(share: Share) -> Link:
    host, cpus, gpus, _ = share
    command = [
        *("srun", "--job-name=localray", f"--nodelist={host}", "--nodes=1", "--ntasks=1"),
        *(f"--cpus-per-task={cpus}", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
        # Without --gpus, a step inherits the job's request, such as one for each task or 8 in all.
        *([f"--gpus={gpus}"] if gpus else []),
        "--overlap",  # The program may start steps of its own.
        *(sys.executable, "-c", BOOT),
    ]
    variables = {name: text for name, text in os.environ.items() if not _JOB_SHAPE.fullmatch(name)}
    # Ctrl-C is for the program, which may need the cluster to save its work.
    return Link(host, command, env=variables, start_new_session=True)


def _show(timeout: float, *what: str) -> str:
    try:
        return subprocess.check_output(["scontrol", "show", *what], text=True, timeout=timeout)
    except (OSError, subprocess.SubprocessError) as error:
        raise FleetError(f"Cannot ask Slurm about the allocation: {error}") from None
