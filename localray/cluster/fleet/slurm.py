"""Reaches the hosts of a Slurm allocation, with one step for each."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

from localray.cluster.fleet.links import BOOT, FleetError, Link
from localray.transport import tokens

REMEDY = "Run this from an environment that all of the allocation's hosts share."

# srun takes these as options. They describe the whole job or its tasks, and do not fit a step that
# is one task on one host.
_JOB_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|CPUS_PER_\w+|TRES_PER_TASK|GPUS|GPUS_PER_\w+|GPU_BIND)"
)


class Share(NamedTuple):
    """What the job has on one host."""

    host: str
    cpus: int
    gpus: int


def allocation() -> list[Share]:
    id, names, counts = (
        os.environ.get(f"SLURM_JOB_{name}") for name in ("ID", "NODELIST", "CPUS_PER_NODE")
    )
    if not (id and names and counts):
        raise FleetError(
            "This is not inside a Slurm allocation. Put the command in a script for `sbatch`, or "
            "run it under `salloc`."
        )
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise FleetError("Each task of this step would start a cluster. Run it without `srun`.")
    gpus = {
        host: count
        for group, count in count_gpus(id, _show("job", "--details", id)).items()
        for host in _show("hostnames", group).split()
    }
    hosts = zip(_show("hostnames", names).split(), expand_counts(counts), strict=False)
    return [Share(host, cpus, gpus.get(host, 0)) for host, cpus in hosts]


def count_gpus(id: str, details: str) -> dict[str, int]:
    """Count the job's GPUs by group of hosts. `details` may cover all the jobs of an array."""
    own = "".join(
        job for job in re.split(r"(?m)^(?=JobId=)", details) if job.startswith(f"JobId={id} ")
    )
    return {
        group: sum(map(int, counts))
        for group, granted in re.findall(r"(?m)^ +Nodes=(\S+) .*GRES=(\S*)", own)
        if (counts := re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)\(", granted))
    }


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
    host, cpus, gpus = share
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


def _show(*what: str) -> str:
    try:
        command = ["scontrol", "show", *what]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise FleetError(f"Cannot ask Slurm about the allocation: {error}") from None
