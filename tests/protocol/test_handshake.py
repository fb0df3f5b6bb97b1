"""Two ends of the handshake, joined in memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localray.exceptions import AuthenticationError
from localray.protocol import handshake, wire
from localray.protocol.handshake import Handshake, Target
from tests.properties import quick

TOKEN, TARGET = b"a" * 32, Target(bytes(28), b"w0123456789abcdef")


def converse(caller, listener, piece=1000, flip=None):
    """`flip` is the position, in all that is said, of a byte to change on its way."""
    inboxes, position = {caller: b"", listener: b""}, 0
    while caller.wanted or listener.wanted:
        for end, other in ((listener, caller), (caller, listener)):
            said, end.outgoing = bytearray(end.outgoing), b""
            if flip is not None and 0 <= flip - position < len(said):
                said[flip - position] ^= 1
            inboxes[other] += said
            position += len(said)
            if data := inboxes[other][: min(piece, other.wanted)]:
                inboxes[other] = inboxes[other][len(data) :]
                other.feed(data)
    return position


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_the_listener_learns_the_target_however_the_bytes_are_split(piece):
    listener = Handshake(TOKEN)
    converse(Handshake(TOKEN, TARGET), listener, piece)
    assert listener.target == TARGET


def test_no_byte_can_be_changed_unnoticed():
    for position in range(converse(Handshake(TOKEN, TARGET), Handshake(TOKEN))):
        with pytest.raises((AuthenticationError, wire.ProtocolError)):
            converse(Handshake(TOKEN, TARGET), Handshake(TOKEN), flip=position)


def test_a_listener_must_prove_the_token_too():
    caller = Handshake(TOKEN, TARGET)
    said = Handshake(b"other").outgoing + b"+"
    while said:
        part, said = said[: caller.wanted], said[caller.wanted :]
        caller.feed(part)
    with pytest.raises(AuthenticationError, match="does not hold"):
        caller.feed(caller.outgoing[-32:])  # Its own proof, sent back.


@pytest.mark.parametrize(
    "module, name, value, text",
    [
        (wire, "PREAMBLE", wire.PREAMBLE[:-1] + b"\x63", r"Python 3\.99, and this process .* 3\."),
        (wire, "PREAMBLE", wire.MAGIC + b"\x63" + wire.PREAMBLE[-2:], "protocol 99 .* protocol"),
        (handshake, "__version__", "99.0", f"99.0, and this process {handshake.__version__}"),
        (wire, "SCHEMAS", bytes(8), f"another build .*{'0' * 16} there, {wire.SCHEMAS.hex()} here"),
    ],
)
def test_a_mismatch_names_both_versions(module, name, value, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, value)
        listener = Handshake(TOKEN)
    with pytest.raises(wire.ProtocolError, match=text):
        converse(Handshake(TOKEN, TARGET), listener)


@pytest.mark.parametrize("tls, text", [(True, "set LOCALRAY_TLS=0"), (False, "Drop --no-tls")])
def test_ends_that_disagree_on_tls_both_refuse(tls, text):
    caller, listener = Handshake(TOKEN, TARGET, tls=tls), Handshake(TOKEN, tls=not tls)
    with pytest.raises(wire.Mismatch):
        converse(caller, listener)
    caller.feed(listener.outgoing[:1])
    with pytest.raises(wire.Mismatch, match=text):
        caller.feed(listener.outgoing[1:])


@quick
@given(st.sampled_from([None, TARGET]), st.integers(0, 80), st.binary(min_size=300, max_size=300))
def test_no_garbage_gets_through(target, genuine, garbage):
    end, data = Handshake(TOKEN, target), Handshake(TOKEN).outgoing[:genuine] + garbage
    with pytest.raises((AuthenticationError, wire.ProtocolError)):
        while end.wanted:
            part, data = data[: end.wanted], data[end.wanted :]
            end.feed(part)
