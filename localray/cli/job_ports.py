"""Opens the ports of the Jobs API for `start --head`, which hands them to control."""

import os
import socket

from localray.protocol import addresses
from localray.transport import discovery

_USUAL_PORT = 8265


class JobPorts:
    def __init__(self) -> None:
        self.listeners: list[socket.socket] = []
        self.notices: list[str] = []
        os.environ.pop(addresses.JOBS_TLS, None)  # A job of another cluster may be running this.

    def open_plain(self, port: int | None) -> None:
        """A taken port is no failure, since most clusters never get a request on it."""
        port = _USUAL_PORT if port is None else port
        try:
            listener = socket.create_server((addresses.LOCAL_IP, port))
        except OSError as error:
            self.notices.append(
                f"The Jobs API is not served on port {port}: {os.strerror(error.errno or 0)}. "
                "`localray job` works without it. For HTTP, choose another --dashboard-port."
            )
        else:
            self.listeners.append(listener)
            self.note_plain(addresses.address(*listener.getsockname()))

    def note_plain(self, place: str) -> None:
        self.notices.append(f"The Jobs API is at http://{place}. For its key: `localray job key`")

    def open_tls(self, address: str) -> None:
        try:
            host, port = discovery.parse(address)
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family)
        except ValueError:
            raise ValueError(
                f"--jobs-tls-address must be like 0.0.0.0:8266, but got {address!r}."
            ) from None
        except OSError as error:
            raise ValueError(f"--jobs-tls-address cannot be {address}: {error.strerror}.") from None
        self.listeners.append(listener)
        os.environ[addresses.JOBS_TLS] = f"{listener.fileno()} {host}"
        self.notices.append(
            f"The Jobs API is at https://{addresses.address(host, listener.getsockname()[1])}. "
            "`localray job certificate` prints what verifies it."
        )

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()
