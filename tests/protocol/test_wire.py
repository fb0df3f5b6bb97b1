"""The parser gives back what was sent, however it is split, and refuses all else."""

import itertools
import struct

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from localray.protocol import messages as m
from localray.protocol import wire
from localray.protocol.values import Blob, Failure, Packed
from tests.properties import names, quick

ids = st.binary(max_size=28)
values = st.one_of(
    st.binary(max_size=300),
    st.builds(Packed, st.none(), st.builds(Blob, ids, st.tuples(st.integers(0, 2**50)))),
    st.builds(Failure, st.just("RayTaskError"), st.sampled_from(["", "naïve\n"]), ids),
)
messages = st.one_of(
    st.builds(m.Release, ids),
    st.builds(m.Resolve, ids, values),
    st.builds(m.Response, st.integers(0, 2**40), st.lists(ids, max_size=3)),
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2**64 - 1) | ids | names,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(names, inner),
    max_leaves=6,
)
batches = st.lists(st.lists(messages, max_size=3), max_size=4)


def frame(body):
    return struct.pack("<I", len(body)) + body


@quick
@given(batches, st.lists(st.integers(1, 200), min_size=1, max_size=5))
def test_each_message_arrives_with_the_last_byte_of_its_frame(batches, steps):
    frames = [wire.encode(batch) for batch in batches]
    ends = list(itertools.accumulate(map(len, frames), initial=len(wire.OPENING)))[1:]
    stream, parser = wire.OPENING + b"".join(frames), wire.Parser()
    received, position = [], 0

    for step in itertools.cycle(steps):
        received += parser.feed(stream[position : position + step])
        position += step
        due = [batch for batch, end in zip(batches, ends, strict=True) if end <= position]
        assert received == list(itertools.chain(*due))
        if position >= len(stream):
            break


@quick
@given(messages, st.integers(0, 400), st.binary(min_size=1, max_size=8))
def test_a_damaged_frame_gives_messages_or_a_protocol_error(message, position, garbage):
    body = bytearray(wire.encode([message])[4:])
    position %= len(body)
    body[position : position + len(garbage)] = garbage

    try:
        received = wire.Parser().feed(wire.OPENING + frame(body))
    except wire.ProtocolError as error:
        assert "malformed" in str(error)
    else:
        assert all(isinstance(each, m.Message) for each in received)


@quick
@given(st.sampled_from(wire._TYPES), st.lists(anything, max_size=6))
def test_any_fields_of_any_message_are_refused_or_survive_another_trip(cls, fields):
    data = frame(msgspec.msgpack.encode([[cls.__name__, *fields]]))

    try:
        (message,) = wire.Parser().feed(wire.OPENING + data)
    except wire.ProtocolError:
        assert wire.decode_lone(data) is None
    else:
        assert type(message) is cls
        assert wire.decode_lone(data) == wire.decode_lone(wire.encode([message])) == message


@quick
@given(st.binary(max_size=20))
@example(b"\x91" * 100_000)  # Nested beyond any stack.
@example(b"\xdd\x7f\xff\xff\xff")  # An array that claims two billion items.
@example(b"\x81\x80\x00")  # A map as a key.
@example(b"\xc7\x0c\xff" + bytes(4) + b"\x7f" * 8)  # A time beyond the calendar.
def test_any_bytes_as_a_body_give_a_message_or_a_protocol_error(body):
    data = frame(wire.encode([m.Response(1, None)])[4:-1] + body)

    try:
        received = wire.Parser().feed(wire.OPENING + data)
    except wire.ProtocolError:
        assert wire.decode_lone(data) is None
    else:
        assert [message.token for message in received] == [1]


@quick
@given(st.binary(min_size=len(wire.PREAMBLE)).filter(lambda b: not b.startswith(b"localray")))
def test_a_stranger_is_refused(greeting):
    with pytest.raises(wire.ProtocolError, match="not a localray process"):
        wire.Parser().feed(greeting)


@pytest.mark.parametrize("index", [-3, -2, -1], ids=["protocol", "major", "minor"])
def test_another_version_is_refused_and_both_are_named(index):
    theirs = bytearray(wire.PREAMBLE)
    theirs[index] += 1

    with pytest.raises(wire.ProtocolError) as caught:
        wire.Parser().feed(theirs)

    for preamble in (theirs, wire.PREAMBLE):
        assert "protocol {} on Python {}.{}".format(*preamble[-3:]) in str(caught.value)


def test_an_impossible_length_is_refused_before_its_bytes_come():
    with pytest.raises(wire.ProtocolError, match="exceeds"):
        wire.Parser().feed(wire.OPENING + struct.pack("<I", wire.MAX_FRAME + 1))


def test_a_batch_too_long_for_a_frame_is_split_but_a_message_is_not(monkeypatch):
    monkeypatch.setattr(wire, "MAX_FRAME", 100)
    batch = [m.Release(bytes([number]) * 28) for number in range(9)]
    stream, parser = wire.OPENING + wire.encode(batch), wire.Parser()

    assert [message for byte in stream for message in parser.feed(bytes([byte]))] == batch
    with pytest.raises(wire.ProtocolError, match="exceeds"):
        wire.encode([m.Release(bytes(100))])


def test_a_build_with_other_messages_is_refused_in_plain_words():
    theirs = wire.PREAMBLE + bytes(len(wire.OPENING) - len(wire.PREAMBLE))

    with pytest.raises(wire.ProtocolError, match=r"another build of localray.*Install the same"):
        wire.Parser().feed(theirs)
