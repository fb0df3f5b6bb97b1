"""Reaches the hosts of a Slurm allocation, with one step for each."""

import os
import re
import subprocess
import sys

from localray.cluster import tokens
from localray.cluster.fleet.links import BOOT, FleetError, Link

REMEDY = "Run this from an environment that all of the allocation's hosts share."

# srun takes these as options. They describe the whole job or its tasks, and do not fit a step that
# is one task on one host. Without them, a step gets all of the job's GPUs on its host.
_JOB_SHAPE = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|CPUS_PER_\w+|TRES_PER_TASK|GPUS|GPUS_PER_\w+|GPU_BIND)"
)


def allocation() -> dict[str, int]:
    """Its hosts in order, with the CPUs that it has on each."""
    names, counts = (os.environ.get(f"SLURM_JOB_{name}") for name in ("NODELIST", "CPUS_PER_NODE"))
    if not (names and counts):
        raise FleetError(
            "This is not inside a Slurm allocation. Put the command in a script for `sbatch`, or "
            "run it under `salloc`."
        )
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise FleetError("Each task of this step would start a cluster. Run it without `srun`.")
    command = ["scontrol", "show", "hostnames", names]
    try:
        hosts = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise FleetError(f"Cannot list the allocation's hosts: {error}") from None
    return dict(zip(hosts.split(), expand_counts(counts), strict=False))


def expand_counts(text: str) -> list[int]:
    """`72(x2),36` means 72, 72 and 36."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def provide_token() -> None:
    """Each host reads it for itself, since Slurm does not encrypt a step's stdin."""
    tokens.load_or_create()
    if not (os.environ.get(tokens.VARIABLE) or os.path.isfile(tokens.path())):
        raise FleetError(f"Other hosts cannot read {tokens.path()}. Keep the token in a file.")


def link(host: str, cpus: int) -> Link:
    command = [
        *("srun", "--job-name=localray", f"--nodelist={host}", "--nodes=1", "--ntasks=1"),
        *(f"--cpus-per-task={cpus}", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
        "--overlap",  # The program may start steps of its own.
        *(sys.executable, "-c", BOOT),
    ]
    variables = {name: text for name, text in os.environ.items() if not _JOB_SHAPE.fullmatch(name)}
    # Ctrl-C is for the program, which may need the cluster to save its work.
    return Link(host, command, env=variables, start_new_session=True)
