"""With /proc mounted hidepid=1, other users' processes can be seen but not read."""

import shutil
import subprocess
import sys

import pytest

from tests.support import PATIENCE

DRIVER = """
import os, psutil
from localray.transport import discovery

os.setgroups([])
os.setgid(65534)
os.setuid(65534)  # Our parent stays root's, as sshd does.
print(discovery.own_clusters())
"""


def test_the_search_for_a_cluster_stops_at_another_users_process():
    mount = 'mount -t proc -o hidepid=1 proc /proc && exec "$@"'
    private = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    if not shutil.which("unshare") or subprocess.run([*private, "true"], **options).returncode:
        pytest.skip("needs root, to mount /proc")

    finished = subprocess.run([*private, sys.executable, "-c", DRIVER], **options)

    assert (finished.stdout, finished.stderr) == ("[]\n", "")
