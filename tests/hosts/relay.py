"""Someone on the path: a relay that records all bytes, and alters some."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, address, ip):
        self.flows = []  # What has passed, for each connection and direction.
        self._upstream = address
        self._listener = socket.create_server((ip, 0))
        self.address = f"{ip}:{self._listener.getsockname()[1]}"
        self._sockets, self._threads, self._victims = [], [], []
        self._accepting = self._start(self._accept)

    def has_seen(self, text):
        return any(text in flow for flow in self.flows)

    def alter_next(self, target, *, to_caller, longer_than=0):
        """Flip a bit in the next bytes of a connection whose handshake has named this target."""
        self._victims.append((target, to_caller, longer_than))

    def has_altered(self):
        return not self._victims

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for sock in (self._listener, *self._sockets):
            sock.close()

    def _start(self, function, *args):
        self._threads.append(thread := threading.Thread(target=function, args=args, daemon=True))
        thread.start()
        return thread

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(caller := self._listener.accept()[0])
                self._sockets.append(listener := socket.create_connection(self._upstream))
                self.flows += (said := bytearray(), heard := bytearray())
                self._start(self._carry, caller, listener, said, said)
                self._start(self._carry, listener, caller, heard, said)

    def _carry(self, source, sink, flow, said):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := bytearray(source.recv(2**18)):
                for target, to_caller, size in (victims := self._victims)[:1]:
                    if (
                        target in said[:200]
                        and to_caller == (flow is not said)
                        and len(data) > size
                    ):
                        data[-1] ^= 1
                        victims.clear()
                flow += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
