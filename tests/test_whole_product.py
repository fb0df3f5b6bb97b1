"""The README's first program runs unchanged wherever localray does.

differential/check_handoff.py runs it on Ray.
"""

import re
import shutil
import sys
from pathlib import Path

from localray.cluster_utils import Cluster
from tests.hosts.conftest import lab  # noqa: F401
from tests.hosts.lab import LOCALRAY
from tests.support import PATIENCE, start_driver, wait_until

EXAMPLE = Path(__file__).parents[1] / "examples" / "pump_faults.py"
LONG = 8 * PATIENCE


def start(directory, **variables):
    return start_driver(directory, EXAMPLE.read_text(), env={"TMPDIR": str(directory), **variables})


def finish(program, patience=LONG):
    """Check what the program has printed, and return its stderr."""
    try:
        stdout, stderr = program.communicate(timeout=patience)
    finally:
        program.kill()
    assert program.returncode == 0, stdout + stderr
    assert "147,019 clean rows from 6 files" in stdout
    assert "the best of 4 trials is {'width': 32, 'rate': 1.0}" in stdout
    assert re.search(r"9\d\.\d% right after 5 epochs on 2 ranks", stdout), stdout
    assert "all 200 answers are the model's" in stdout
    return stderr


def test_on_one_machine_it_uses_nothing_that_ray_lacks(tmp_path):
    with start(tmp_path, LOCALRAY_CHECK_PORTABILITY="1") as program:
        stderr = finish(program)

    assert "Warning" not in stderr and "Traceback" not in stderr


def test_on_a_cluster_it_outlasts_the_loss_of_a_node(tmp_path):
    """The node has all the CPUs, so both ranks and all blocks of the data go with it."""
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}) as cluster:
        node = cluster.add_node(num_cpus=2)
        with start(tmp_path, RAY_ADDRESS=cluster.address) as program:

            def has_trained():
                return any(tmp_path.glob("*/*/checkpoint_*/model.npz")) or program.poll()

            wait_until(has_trained, "the first epoch is saved", LONG)
            cluster.remove_node(node, allow_graceful=False)
            cluster.add_node(num_cpus=2)

            finish(program)


def test_as_a_job_it_spans_two_hosts(lab, tmp_path):  # noqa: F811
    """The laptop has no node. Hosts talk only through TLS, and share only the storage."""
    for name in ("head", "other"):
        lab.host(name).start()
    laptop = lab.host("laptop")
    shutil.copy(EXAMPLE, laptop.temp)
    submit = [*LOCALRAY, "job", "submit", f"--address={lab.address}", "--working-dir=.", "--"]

    with laptop.popen(*submit, sys.executable, EXAMPLE.name, f"--storage={tmp_path}") as job:
        finish(job)
