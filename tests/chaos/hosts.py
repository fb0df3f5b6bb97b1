"""A `Cluster` whose nodes each have a host of their own, and so talk over TCP."""

import json
import os
import secrets

import localray as ray
from localray.cluster.admin import Admin
from localray.cluster_utils import Cluster, Node
from localray.protocol import messages as m
from localray.transport import tokens
from tests.hosts.lab import Lab
from tests.support import wait_until


class HostCluster(Cluster):
    """The first node is the head, and this process moves to its host."""

    def __init__(self, directory, host_count):
        super().__init__()
        os.environ[tokens.VARIABLE] = secrets.token_hex(32)
        self.host_of = {}  # By node.
        self._lab = Lab(directory / "lab")
        for number in range(host_count):
            self._lab.host(f"host{number}")

    @property
    def address(self):
        return self._lab.address

    def add_node(self, *, object_spilling_directory, temp_dir=None, _system_config=None, **shape):
        """`localray start` keeps its logs where it spills, so `temp_dir` is of no use."""
        host = next(host for host in self._lab.hosts if host not in self.host_of.values())
        options = [f"--{key.replace('_', '-')}={json.dumps(value)}" for key, value in shape.items()]
        settings = {f"RAY_{name}": str(value) for name, value in (_system_config or {}).items()}
        host.start(*options, f"--temp-dir={object_spilling_directory}", env=settings)
        if not self._nodes:
            host.enter()
        with Admin(self.address) as admin:
            node = Node(admin.ask(m.ListNodes())[-1].info, self.address, None)
        self._nodes.append(node)
        self.host_of[node] = host
        return node

    def remove_node(self, node, allow_graceful=True):
        super().remove_node(node, allow_graceful)
        del self.host_of[node]

    def shutdown(self):
        try:
            ray.shutdown()
            if self.address:
                self._lab.hosts[0].localray("stop")
            for host in self._lab.hosts:
                wait_until(host.is_clean, f"nothing is left on {host.name}")
        finally:
            self._lab.close()
