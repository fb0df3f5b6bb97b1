"""Starts a private cluster, which lasts until its launcher stops it or dies."""

import os
import socket
import subprocess
import time

from localray.cluster import directories, processes
from localray.core.config import Config
from localray.rpc import sockets
from localray.rpc.blocking import BlockingConnection
from localray.rpc.messages import Launch
from localray.rpc.specs import NodeSpec

_STOP_TIMEOUT = 10
_FORCED_STOP_TIMEOUT = 1


class PrivateCluster:
    """One new interpreter, which becomes control and forks the first node.

    It watches a socket of ours, the lifeline. That closes however this process ends, and unlike
    a parent-death signal it does not care which thread made it.
    """

    def __init__(self, config: Config, node: NodeSpec, *, keep_logs_in: bytes | None) -> None:
        self.port, directory = directories.claim_port()
        self.directory = directory.path
        self._roots = (directories.socket_root(), node.spill_root)
        self.log_directory = node.log_directory = directory.path + b"/logs"
        if keep_logs_in:
            node.keep_logs = True
            session = f"session_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.port}".encode()
            self.log_directory = node.log_directory = os.path.join(keep_logs_in, session, b"logs")
        try:
            os.makedirs(self.log_directory, 0o700)
            self._start(directory)
        except BaseException:
            directory.remove()
            raise
        os.close(directory.lock)  # Control has its own copy.
        self._lifeline.send([Launch(config, node, self.port, directory.path)])

    def _start(self, directory: directories.Directory) -> None:
        ours, theirs = socket.socketpair()
        self._lifeline = BlockingConnection(ours)
        # Listening here lets the driver connect while the interpreter is still starting.
        listener = sockets.listen(sockets.control_socket(directory.path))
        self._log = open(self.log_directory + b"/runtime.log", "a+b")  # noqa: SIM115
        with theirs, listener:
            descriptors = (theirs.fileno(), listener.fileno(), directory.lock)
            command, environment = processes.interpreter("head", *descriptors)
            try:
                self._process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=descriptors,
                    start_new_session=True,  # Ctrl-C in the terminal is for the driver alone.
                )
            except BaseException:
                self.abandon()
                raise

    def stop(self, *, force: bool = False) -> str:
        """End every process and remove every file. Returns the end of what they wrote."""
        lifeline = self._lifeline.socket
        try:
            lifeline.shutdown(socket.SHUT_WR)
            lifeline.settimeout(_FORCED_STOP_TIMEOUT if force else _STOP_TIMEOUT)
            while self._lifeline.read() is not None:  # Control's exit closes its end.
                pass
        except OSError:
            pass  # Already gone.
        finally:
            self._process.kill()  # If it had not ended, the daemon now ends its own session.
            self._process.wait()
            log = self._log.fileno()
            last_words = os.pread(log, 4000, max(0, os.fstat(log).st_size - 4000))
            self.abandon()
            directories.sweep(*self._roots)
        return last_words.decode(errors="replace")

    def abandon(self) -> None:
        """Close our descriptors. A forked child must, or it would keep the cluster alive."""
        self._lifeline.socket.close()
        self._log.close()
