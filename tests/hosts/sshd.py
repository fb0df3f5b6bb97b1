"""Real ssh servers on a lab's hosts, with keys and a client configuration of their own."""

import os
import shutil
import subprocess
from unittest import SkipTest

from tests import leaks
from tests.hosts.lab import need_namespaces

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")

_SERVER = """
HostKey {directory}/key
AuthorizedKeysFile {directory}/key.pub
PasswordAuthentication no
PidFile none
StrictModes no
UseDNS no
SetEnv {variables}
"""
_CLIENT = """
Host *
BatchMode yes
IdentityAgent none
IdentityFile {directory}/key
KexAlgorithms curve25519-sha256
HostKeyAlias lab
UserKnownHostsFile {directory}/known_hosts
"""


class Ssh:
    def __init__(self, directory):
        if not (SSHD and shutil.which("ssh")):
            raise SkipTest("needs OpenSSH")
        need_namespaces()
        self._directory = directory
        self._config = directory / "config"
        self.command = f"ssh -F {self._config}"
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "key"]
        subprocess.run(keygen, check=True)
        (directory / "known_hosts").write_text("lab " + (directory / "key.pub").read_text())
        self._config.write_text(_CLIENT.format(directory=directory))

    def name(self, host):
        with self._config.open("a") as config:
            config.write(f"Host {host.name}\nHostName {host.ip}\n")

    def serve(self, host, **variables):
        """A login has an empty home, with no token. The server ends with the host."""
        inherited = {name: os.environ.get(name, "") for name in (leaks.MARK, "PYTHONPATH")}
        variables = inherited | host.variables | {"HOME": host.temp} | variables
        settings = " ".join(f'"{name}={value}"' for name, value in variables.items())
        config = host.temp / "sshd_config"
        config.write_text(_SERVER.format(directory=self._directory, variables=settings))
        host.shell(f"mount -t tmpfs none /run; mkdir /run/sshd; env -i {SSHD} -f {config}")
        self.name(host)
