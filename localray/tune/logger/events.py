"""TensorBoard's event files: protocol buffers in TFRecord frames.

The few messages needed are encoded here, because a library's writer costs a thread for each
trial, and its import alone takes longer than a hundred short trials. The numbers are those of
the fields in TensorBoard's event.proto, summary.proto and the hparams plug-in's plugin_data.proto.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Mapping
from typing import Any

_FLOAT32_MAX = 3.4028234e38


def header(wall_time: float) -> bytes:
    return _frame(_double(1, wall_time) + _text(3, "brain.Event:2"))


def scalars(wall_time: float, step: int, values: Mapping[str, float]) -> bytes:
    summary = b"".join(_scalar_prefix(tag) + _float32(value) for tag, value in values.items())
    return _frame(_double(1, wall_time) + b"\x10" + _varint(step % 2**64) + _bytes(5, summary))


def hyperparameters(wall_time: float, params: Mapping[str, Any]) -> bytes:
    """What the HPARAMS dashboard shows beside the run's scalars."""
    entries = b"".join(
        _bytes(1, _text(1, name) + _bytes(2, _any_value(value))) for name, value in params.items()
    )
    plugin_data = _text(1, "hparams") + _bytes(2, _bytes(3, entries))
    value = _text(1, "_hparams_/session_start_info") + _bytes(9, _bytes(1, plugin_data))
    return _frame(_double(1, wall_time) + _bytes(5, _bytes(1, value)))


@functools.lru_cache(maxsize=1024)
def _scalar_prefix(tag: str) -> bytes:
    """A Summary.Value but for its last four bytes, which are the number."""
    return _bytes(1, _text(1, tag) + b"\x15" + bytes(4))[:-4]


def _any_value(value: Any) -> bytes:
    if isinstance(value, bool):
        return b"\x20" + _varint(value)
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
        return _double(2, value)
    return _text(3, str(value))


def _float32(value: float) -> bytes:
    return struct.pack("<f", value * math.inf if abs(value) > _FLOAT32_MAX else value)


def _double(field: int, value: float) -> bytes:
    return struct.pack("<Bd", field << 3 | 1, value)


def _text(field: int, text: str) -> bytes:
    return _bytes(field, text.encode("utf-8", "backslashreplace"))


def _bytes(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _frame(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord wants it."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82F63B78 if entry & 1 else 0) for entry in table]
    return table
