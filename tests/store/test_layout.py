"""An object's header is the list of its buffers' sizes. It alone says where each one lies."""

import itertools

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from localray.protocol import messages as m
from localray.protocol import values, wire
from localray.store import arena
from tests.properties import names, quick

pieces = st.lists(st.binary(max_size=150), max_size=3)
parts = st.tuples(st.lists(st.binary(min_size=1), min_size=1), st.lists(pieces, max_size=5)).map(
    lambda pair: [pair[0], *pair[1]]  # A pickle is never empty, though a buffer may be.
)
scalars = st.none() | st.integers(-2, 2**63 - 1) | st.binary(max_size=4) | names
junk = st.recursive(scalars, lambda inner: st.lists(inner, max_size=4), max_leaves=8)
blobs = st.tuples(st.binary(max_size=4) | junk, st.lists(st.integers(0, 99)) | junk, scalars)
headers = st.tuples(st.integers(0, 2), junk, blobs | junk, st.lists(st.binary()) | junk)


@quick
@given(parts)
def test_buffers_come_back_whole_aligned_and_apart(tmp_path, parts):
    path, sizes = bytes(tmp_path / "blob"), [sum(map(len, part)) for part in parts]

    arena.write_file(path, parts, sizes)
    buffers = arena.split(arena.map_file(path, arena.blob_size(sizes)), sizes)

    assert [bytes(buffer) for buffer in buffers] == [b"".join(part) for part in parts]
    assert all(buffer.readonly for buffer in buffers)
    for (start, size), (following, _) in itertools.pairwise(
        zip(arena.offsets(sizes), sizes, strict=True)
    ):
        assert start + size <= following and following % 64 == 0


def test_a_large_buffer_starts_a_page_and_a_small_one_does_not_waste_one():
    assert list(arena.offsets([130, 2**22 + 1, 10])) == [0, 4096, 4096 + 2**22 + 64]


@quick
@given(headers)
def test_any_header_is_refused_or_else_safe_for_control_to_look_into(header):
    body = msgspec.msgpack.encode([["Resolve", b"id", header]])
    try:
        (message,) = wire.Parser().feed(wire.OPENING + len(body).to_bytes(4, "little") + body)
    except wire.ProtocolError as error:
        assert "malformed" in str(error)
    else:
        assert type(message) is m.Resolve
        assert all(type(id) is bytes for id in values.contents(message.value))
        assert values.inline_size(message.value) <= len(body)
