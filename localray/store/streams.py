"""Blobs between hosts: a request, an answer, then the bare bytes, on a socket of their own.

The bytes go from the sender's memory to the receiver's, so neither holds a second copy. These
functions block, and raise OSError.
"""

import socket
from collections.abc import Sequence
from typing import Any

from localray.core import system
from localray.protocol import wire
from localray.protocol.messages import Message, Place, Request, Response
from localray.store import arena
from localray.store.arena import Arena, Part
from localray.transport.connection import read_answer

_CHUNK = 2**20


def ask(sock: socket.socket, request: Request[Any]) -> Any:
    send_requests(sock, [request])
    return hear_answer(sock, request)


def send_requests(sock: socket.socket, requests: Sequence[Request[Any]]) -> None:
    """The peer answers them in order."""
    sock.sendall(b"".join(wire.encode([request]) for request in requests), wire.SEND_FLAGS)


def answer(sock: socket.socket, body: object) -> None:
    sock.sendall(wire.encode([Response(0, body)]), wire.SEND_FLAGS)


def hear_answer(sock: socket.socket, request: Request[Any]) -> Any:
    if not isinstance(response := hear(sock), Response):
        raise wire.ProtocolError("The peer did not answer.")
    return read_answer(type(request), response)


def hear(sock: socket.socket) -> Message:
    """One message, and not a byte of what follows it."""
    frame = bytearray(4)
    receive(sock, memoryview(frame))
    if (length := int.from_bytes(frame, "little")) > _CHUNK:
        raise wire.ProtocolError(f"A request of {length:,} bytes is too long.")
    frame += bytes(length)
    receive(sock, memoryview(frame)[4:])
    if (message := wire.decode_lone(bytes(frame))) is None:
        raise wire.ProtocolError("Expected one message.")
    return message


def send(sock: socket.socket, data: bytes | memoryview) -> None:
    """Unlike with `sendall`, the socket's timeout limits a pause and not the whole."""
    rest = memoryview(data)
    while rest:
        rest = rest[sock.send(rest, wire.SEND_FLAGS) :]


def send_parts(sock: socket.socket, parts: Sequence[Part], sizes: Sequence[int]) -> None:
    sent = 0
    for position, piece in arena.pieces(0, parts, sizes):
        send(sock, bytes(position - sent))
        send(sock, piece)
        sent = position + len(piece)
    send(sock, bytes(arena.blob_size(sizes) - sent))


def receive(sock: socket.socket, memory: memoryview) -> None:
    while memory:
        if not (count := sock.recv_into(memory, min(len(memory), 2**30), socket.MSG_WAITALL)):
            raise ConnectionResetError("The peer hung up.")
        memory = memory[count:]


def receive_into_store(sock: socket.socket, store: Arena | None, place: Place, size: int) -> None:
    if place.path:
        with open(place.path, "wb", 0) as file:
            _receive_into_file(sock, file.fileno(), 0, size)
        return
    assert store
    if place.cold and system.CAN_WRITE_SEGMENTS:  # As in `Arena.write`.
        _receive_into_file(sock, store.fileno(), place.offset, size)
    else:
        receive(sock, store.memory[place.offset : place.offset + size])


def _receive_into_file(sock: socket.socket, fd: int, start: int, size: int) -> None:
    buffer = memoryview(bytearray(min(size, _CHUNK)))
    for done in range(0, size, _CHUNK):
        chunk = buffer[: size - done]
        receive(sock, chunk)
        arena.write_all(fd, chunk, start + done)
