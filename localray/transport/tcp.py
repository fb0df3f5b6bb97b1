"""TCP sockets. None leaves this module before its handshake has succeeded.

Those of `Dial` and `AuthenticatingListener` may yet be passed on or relayed, so they come without
TLS. Whoever keeps one must pass it to `secure`.
"""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Callable, Iterable
from functools import partial

from localray.core import system
from localray.core.clock import now
from localray.exceptions import AuthenticationError
from localray.protocol import wire
from localray.protocol.handshake import Handshake, Target
from localray.protocol.peer import ignore
from localray.protocol.specs import Credentials
from localray.transport import sockets
from localray.transport.connection import serve
from localray.transport.reactor import Reactor

Address = tuple[str, int]

GREETING_TIMEOUT = 3.0
MOST_STRANGERS = 256  # Handshakes at a time. One more displaces the oldest.

_CONNECT_TIMEOUT = 10.0
_REDIAL = 0.2
_HOPELESS = (AuthenticationError, wire.ProtocolError)


def listen(ips: Iterable[str], port: int) -> list[socket.socket]:
    """Listen on one port, any if it is 0, at each of these addresses."""
    listeners: list[socket.socket] = []
    try:
        for ip in ips:
            listeners.append(socket.create_server((ip, port), family=_family(ip), backlog=4096))
            port = listeners[0].getsockname()[1]
    except BaseException:
        for listener in listeners:
            listener.close()
        raise
    return listeners


def connect(
    address: Address, credentials: Credentials, target: Target, patience: float, *, persist: bool
) -> socket.socket:
    """Wait for a connection. With `persist`, also wait out a link that is down."""
    deadline = now() + patience
    while True:
        try:
            sock = _connect(address, _handshake(credentials, target), patience)
            return secure(sock, credentials, target, is_caller=True)
        except OSError as error:
            is_final = isinstance(error, (ConnectionRefusedError, *_HOPELESS))
            if is_final or not persist or now() > deadline:
                raise
        time.sleep(_REDIAL)


def accept(listener: socket.socket, credentials: Credentials, patience: float) -> socket.socket:
    """Take a connection and wait for its handshake. Raises OSError if the caller is a stranger."""
    sock = listener.accept()[0]
    sock.settimeout(GREETING_TIMEOUT)
    _greet(sock, handshake := _handshake(credentials), patience)
    return secure(sock, credentials, handshake.target, is_caller=False)


def prepare(credentials: Credentials) -> None:
    """Load what TLS needs. `secure` then takes no descriptor, and so cannot fail."""
    if credentials.identity:
        from localray.transport import tls, tls_socket  # noqa: F401

        tls.prepare(credentials.identity)


def secure(
    sock: socket.socket, credentials: Credentials, target: Target, *, is_caller: bool
) -> socket.socket:
    """Start TLS, unless the cluster has it off. It takes over the socket, and never waits."""
    if not credentials.identity:
        return sock

    from localray.transport.tls_socket import TlsSocket

    return TlsSocket(sock, credentials.identity, target, is_caller=is_caller)


def _handshake(credentials: Credentials, target: Target | None = None) -> Handshake:
    return Handshake(credentials.token, target, tls=credentials.identity is not None)


def _connect(address: Address, handshake: Handshake, patience: float) -> socket.socket:
    return _greet(socket.create_connection(address, _CONNECT_TIMEOUT), handshake, patience)


def _greet(sock: socket.socket, handshake: Handshake, patience: float) -> socket.socket:
    try:
        _say(sock, handshake)
        while handshake.wanted:
            _step(sock, handshake)
        tune(sock, patience)
        sock.setblocking(True)
    except BaseException:
        sock.close()
        raise
    return sock


class _Greeting:
    """A handshake on the reactor. Unless it is closed first, `done` gets the socket or an error."""

    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket,
        handshake: Handshake,
        done: Callable[[socket.socket | OSError], object],
    ) -> None:
        self._reactor = reactor
        self._socket = sock
        self._handshake = handshake
        self._done = done
        reactor.connections.add(self)
        reactor.watch(sock.fileno(), self._on_event)
        reactor.call_later(GREETING_TIMEOUT, self.fail, TimeoutError("It did not answer."))

    def fail(self, error: OSError) -> None:
        if self in self._reactor.connections:
            self.close()
            self._done(error)

    def close(self) -> None:
        if self in self._reactor.connections:
            self._leave_reactor()
            self._socket.close()

    def abandon(self) -> None:
        self._socket.close()

    def _on_event(self, _: int) -> None:
        try:
            while self._handshake.wanted:
                _step(self._socket, self._handshake)
        except BlockingIOError:
            return
        except OSError as error:
            self.fail(error)
        else:
            self._leave_reactor()
            self._done(self._socket)

    def _leave_reactor(self) -> None:
        self._reactor.connections.remove(self)
        self._reactor.unwatch(self._socket.fileno())


class Dial:
    """Connects without blocking the reactor, and keeps trying for as long as a link may be down."""

    def __init__(
        self,
        reactor: Reactor,
        address: Address,
        credentials: Credentials,
        target: Target,
        patience: float,
        done: Callable[[socket.socket | OSError], object],
    ) -> None:
        self._reactor = reactor
        self._address = address
        self._new_handshake = partial(_handshake, credentials, target)
        self._patience = patience
        self._deadline = now() + patience
        self._done: Callable[[socket.socket | OSError], object] | None = done
        self._greeting: _Greeting | None = None
        # A lack of descriptors is raised here, or it would later look like a link that is down.
        sockets.new().close()
        reactor.before_sleep(self._try)

    def cancel(self) -> None:
        self._done = None
        if self._greeting:
            self._greeting.close()

    def _try(self) -> None:
        if self._done is None:
            return
        try:
            sock = _start_connecting(self._address, self._patience)
        except OSError as error:
            self._on_tried(error)
        else:
            self._greeting = _Greeting(self._reactor, sock, self._new_handshake(), self._on_tried)

    def _on_tried(self, outcome: socket.socket | OSError) -> None:
        assert self._done
        # Even a refusal is tried again: if the node has died, control is about to say so.
        if isinstance(outcome, OSError) and now() < self._deadline:
            self._reactor.call_later(_REDIAL, self._try)
        else:
            self._done(outcome)


class AuthenticatingListener:
    """Admits those who prove the token. The others cost a descriptor, briefly, and nothing else."""

    def __init__(
        self,
        reactor: Reactor,
        listeners: Iterable[int],
        credentials: Credentials,
        patience: float,
        admit: Callable[[socket.socket, Target], object],
        on_shortage: Callable[[OSError], object] = ignore,
    ) -> None:
        self._reactor = reactor
        self._credentials = credentials
        self._patience = patience
        self._admit = admit
        self._strangers: dict[Handshake, _Greeting] = {}
        for fd in listeners:
            listener = socket.socket(fileno=fd)
            listener.setblocking(False)
            serve(reactor, listener, self._greet, on_shortage)

    def _greet(self, sock: socket.socket) -> None:
        handshake = _handshake(self._credentials)
        try:
            sock.setblocking(False)
            tune(sock, self._patience)
            _say(sock, handshake)
        except OSError:
            sock.close()
            return
        if len(self._strangers) >= MOST_STRANGERS:
            next(iter(self._strangers.values())).fail(TimeoutError())
        on_greeted = partial(self._on_greeted, handshake)
        self._strangers[handshake] = _Greeting(self._reactor, sock, handshake, on_greeted)

    def _on_greeted(self, handshake: Handshake, outcome: socket.socket | OSError) -> None:
        del self._strangers[handshake]
        if isinstance(outcome, socket.socket):
            try:
                self._admit(outcome, handshake.target)
            except OSError:  # The connection has taken the last descriptor, and more were needed.
                outcome.close()


def _start_connecting(address: Address, patience: float) -> socket.socket:
    sock = sockets.new(_family(address[0]))
    try:
        tune(sock, patience)
        if (code := sock.connect_ex(address)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def _step(sock: socket.socket, handshake: Handshake) -> None:
    try:
        handshake.feed(sock.recv(handshake.wanted))
    finally:
        _say(sock, handshake)


def _say(sock: socket.socket, handshake: Handshake) -> None:
    if handshake.outgoing:  # A new socket always has room for so little.
        sock.sendall(handshake.outgoing, wire.SEND_FLAGS)
        handshake.outgoing = b""


def tune(sock: socket.socket, patience: float) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    system.keep_alive(sock, interval=max(1, min(round(patience / 3), 30_000)), misses=6)


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET
