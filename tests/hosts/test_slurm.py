"""`localray slurm` in the allocations of a real Slurm."""

import os
import shlex
import sys

import pytest

from localray.cluster.fleet.slurm import count_gpus, expand_counts, own_job, unmanaged_hosts
from tests.hosts.lab import LOCALRAY
from tests.hosts.slurmd import start_slurm
from tests.support import PATIENCE, run_driver, wait_until

COMMAND = [*LOCALRAY, "slurm", sys.executable, "program.py"]

CENSUS = """
import os, socket, sys
import ray

@ray.remote(num_cpus=1)
class Resident:
    def host(self):
        import ray
        return socket.gethostname() + ":" + os.environ["CUDA_VISIBLE_DEVICES"]

ray.init()
residents = [Resident.remote() for _ in range(int(ray.cluster_resources()["CPU"]))]
print(sorted(ray.get([resident.host.remote() for resident in residents])))
sys.exit(7)
"""

TOTALS = """
import pathlib
import ray

ray.init()
has = ray.cluster_resources()
mebibytes = round((has["memory"] + has["object_store_memory"]) / 2**20)
pathlib.Path("totals").write_text(f"{has['CPU']:g} CPU {has.get('GPU', 0):g} GPU {mebibytes} MiB")
"""
TWO_GPUS = "from localray.core import gpus; gpus.installed_models = lambda: ['NVIDIA L4'] * 2"

ENDLESS = """
import pathlib, signal
import ray

@ray.remote(num_cpus=1)
def stay(number):
    pathlib.Path(f"running-{number}").touch()
    signal.pause()

ray.get([stay.remote(number) for number in range(3)])
"""

WARNED = """
import pathlib, signal, sys, tempfile, time
from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

here = pathlib.Path.cwd()

def loop():
    while not train.get_preemption_info():
        (here / "training").touch()
        time.sleep(0.05)
    with tempfile.TemporaryDirectory() as directory:
        pathlib.Path(directory, "weights").touch()
        train.report({}, train.Checkpoint(directory))
    signal.pause()

def on_warning(*_):
    (here / "saved").write_text(str(len(list(here.glob("run/checkpoint*/weights")))))
    sys.exit()

signal.signal(signal.SIGUSR1, on_warning)
scaling, run = train.ScalingConfig(num_workers=3), train.RunConfig("run", str(here))
DataParallelTrainer(loop, scaling_config=scaling, run_config=run).fit()
"""


@pytest.fixture
def slurm(lab, tmp_path):
    return start_slurm(lab, tmp_path, {"one": 2, "two": 1})


def await_clean(login, hosts):
    wait_until(lambda: not login.run("squeue", "--noheader"), "the job has ended")
    wait_until(lambda: all(host.is_clean() for host in (login, *hosts)), "nothing is left")


def test_a_program_gets_every_cpu_and_gpu_and_its_status_is_passed_on(slurm, tmp_path):
    login, hosts = slurm
    (tmp_path / "program.py").write_text(CENSUS)
    job = f"{shlex.join(COMMAND)} > census"

    login.run("salloc", "--ntasks=3", "--gpus-per-task=1", "sh", "-c", job, cwd=tmp_path, status=7)

    assert (tmp_path / "census").read_text() == "['one:0,1', 'one:0,1', 'two:0']\n"
    assert not any(list(host.temp.glob("localray-*")) for host in hosts)

    broken = [*LOCALRAY, "slurm", "--interface=ib0", "touch", "ran"]
    error = login.run("salloc", "--ntasks=3", *broken, cwd=tmp_path, status=1)
    assert "one: It has no interface ib0" in error and not (tmp_path / "ran").exists()
    await_clean(login, hosts)


def test_a_node_offers_only_the_gpus_and_memory_of_its_job(slurm, tmp_path):
    login, _ = slurm
    (tmp_path / "program.py").write_text(TOTALS)
    (tmp_path / "sitecustomize.py").write_text(TWO_GPUS)

    def totals(*request):
        variables = {"PYTHONPATH": str(tmp_path)}
        login.run("salloc", "--nodelist=one", *request, *COMMAND, cwd=tmp_path, env=variables)
        return (tmp_path / "totals").read_text()

    assert totals("--cpus-per-task=2", "--mem=1G") == "2 CPU 0 GPU 1024 MiB"
    assert totals("--cpus-per-task=2", "--mem-per-cpu=300", "--gpus=1") == "2 CPU 1 GPU 600 MiB"
    assert totals("--gpus=2", "--mem-per-gpu=400") == "1 CPU 2 GPU 800 MiB"


def test_of_a_step_with_several_tasks_only_the_one_with_a_terminal_may_start(slurm, tmp_path):
    login, _ = slurm
    (tmp_path / "program.py").write_text(TOTALS)
    step = ("srun", "--ntasks=3", "--mem=500")
    assert "without `srun`" in login.run(*step, *COMMAND, cwd=tmp_path, status=1)

    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as screen:
        keys.write(f"{shlex.join(COMMAND)}; exit\n".encode())
        with login.popen(*step, "--pty", "sh", cwd=tmp_path, stdin=screen, stdout=screen) as shell:
            try:
                output = shell.communicate(timeout=PATIENCE)
            finally:
                shell.kill()

    assert shell.returncode == 0, output
    assert (tmp_path / "totals").read_text() == "3 CPU 0 GPU 1000 MiB"


def test_scancel_of_a_batch_job_leaves_nothing(slurm, tmp_path):
    login, hosts = slurm
    (tmp_path / "program.py").write_text(ENDLESS)
    submit = ("sbatch", "--parsable", "--ntasks=3", "--gpus=3", "--wrap", shlex.join(COMMAND))
    job = login.run(*submit, cwd=tmp_path).strip()
    wait_until(lambda: len(list(tmp_path.glob("running-*"))) == 3, "all tasks are running")

    login.run("scancel", job)

    await_clean(login, hosts)


# These stand for --signal=B:USR1 and --signal=USR1, which would make the test wait for the clock.
@pytest.mark.parametrize("receiver", [["--batch"], []], ids=["script", "steps"])
def test_on_the_warning_training_saves_and_then_the_program_hears_it(slurm, tmp_path, receiver):
    login, hosts = slurm
    (tmp_path / "program.py").write_text(WARNED)
    submit = ("sbatch", "--parsable", "--ntasks=3", "--wrap", f"exec {shlex.join(COMMAND)}")
    job = login.run(*submit, cwd=tmp_path).strip()
    wait_until((tmp_path / "training").exists, "the ranks are training")

    login.run("scancel", *receiver, "--signal=USR1", job)

    await_clean(login, hosts)
    assert (tmp_path / "saved").read_text() == "1"


def test_outside_an_allocation_it_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    source = "from localray.cli.main import main; main(['slurm', 'true'])"

    assert "`sbatch`" in run_driver(tmp_path, source, returncode=1)[1]


def test_slurms_counts_are_expanded():
    assert expand_counts("72(x2),36,8(x3)") == [72, 72, 36, 8, 8, 8]


def test_gpus_are_counted_for_one_job_of_an_array():
    details = (
        "JobId=71 ArrayJobId=7\n     Nodes=c CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)\n\n"
        "JobId=7 ArrayJobId=7\n   NumNodes=4 NumCPUs=4\n"
        "     Nodes=a[1-2] CPU_IDs=0 Mem=0 GRES=gpu:a100:2(IDX:0,3),gpu:1g.5gb:1(IDX:4)\n"
        "     Nodes=b CPU_IDs=0 Mem=0 GRES=gpu:4(IDX:0-3)\n     Nodes=d CPU_IDs=0 Mem=0 GRES=\n"
    )

    assert count_gpus(own_job("7", details)) == {"a[1-2]": 3, "b": 4}


def test_gpus_that_slurm_does_not_count_are_left_to_the_node_to_find():
    job = "JobId=7 JobName=x\n     Nodes=a CPU_IDs=0 Mem=0 GRES=shard:2(2/8,0/8)\n"
    hosts = (
        "NodeName=a Arch=x86_64\n   Gres=gpu:2,shard:16\n\nNodeName=b Arch=x86_64\n   Gres=(null)\n"
    )

    assert count_gpus(job) == {"a": None}
    assert unmanaged_hosts(hosts) == ["b"]
