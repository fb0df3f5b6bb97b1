"""The source of one top-level module of a job's project, as a chunk of a package."""

import zlib

import msgspec

Sources = dict[str, bytes]  # By path, such as "models/__init__.py".


def pack(sources: Sources) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(sources), 1)


def unpack(chunk: bytes) -> Sources:
    return msgspec.msgpack.decode(zlib.decompress(chunk), type=Sources)
