"""A node's one port. Each connection that comes in is passed to the process that it is for."""

import os
import socket
from collections.abc import Callable

import msgspec

from localray.node.blob_sender import BlobSender
from localray.node.driver_proxy import DriverProxy
from localray.node.storage import Storage
from localray.protocol import addresses
from localray.protocol.handshake import Target
from localray.protocol.specs import Access, Endpoint, NodeInfo
from localray.transport import network, sockets
from localray.transport.connection import serve
from localray.transport.handover import Handover
from localray.transport.reactor import Reactor
from localray.transport.tcp import AuthenticatingListener


class Gateway:
    def __init__(
        self,
        reactor: Reactor,
        access: Access,
        node: NodeInfo,
        storage: Storage,
        listeners: tuple[int, ...],
        on_shortage: Callable[[OSError], object],
    ) -> None:
        self._reactor = reactor
        self._access = access
        self._node = node
        self._storage = storage
        self._socket = addresses.node_socket(node.directory)
        network.preload(access)
        AuthenticatingListener(
            reactor, listeners, access.credentials, access.patience, self._admit, on_shortage
        )
        door = sockets.listen(addresses.handover_socket(self._socket))
        serve(reactor, door, self._take_from_control, on_shortage, sockets.accept_handed_over)

    def on_membership(self, living: list[bytes]) -> None:
        for proxy in list(self._reactor.connections):
            if isinstance(proxy, DriverProxy) and proxy.node not in living:
                proxy.close()

    def _take_from_control(self, handed: tuple[socket.socket, bytes]) -> None:
        """Take over a connection that a driver without a node has made to control's port."""
        sock, note = handed
        endpoint = msgspec.msgpack.decode(note, type=Endpoint)
        if endpoint.host == self._access.host:
            self._deliver(sock, Target(endpoint.node, os.path.basename(endpoint.path)))
        else:
            DriverProxy(self._reactor, self._access, sock, endpoint)

    def _admit(self, sock: socket.socket, target: Target) -> None:
        if target.node in (self._node.id, b""):
            self._deliver(sock, target)
        else:
            sock.close()  # The caller wants a dead node that once had this port.

    def _deliver(self, sock: socket.socket, target: Target) -> None:
        path = os.path.join(self._node.directory, os.path.basename(target.name))
        if target.name != addresses.STREAMS and path != self._socket:
            Handover(self._reactor, sock, path, target.pack())
            return
        sock = network.answer(self._access, sock, target)
        if path == self._socket:
            self._storage.accept_client(sock)
        else:
            BlobSender(self._reactor, self._storage, sock, self._access.patience).start()
