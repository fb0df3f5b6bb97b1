"""Whatever is given as an address is understood, or refused in plain words."""

from hypothesis import example, given
from hypothesis import strategies as st

from localray.protocol import addresses
from localray.transport import discovery
from tests.properties import quick, texts

hosts = st.ip_addresses().map(str) | st.text("az09._-", min_size=1, max_size=30)
pieces = ["ray://", "[", "]", ":", "::1", "a", ".", "80", "65536", "-", "%", " ", "\0", "²", "٣"]


@quick
@given(st.sampled_from(["", "ray://"]), hosts, st.integers(0, 2**16 - 1))
def test_an_address_is_read_as_it_was_written(scheme, host, port):
    assert discovery.parse(scheme + addresses.address(host, port)) == (host, port)


@quick
@given(texts | st.lists(st.sampled_from(pieces), max_size=7).map("".join))
@example("a:" + "9" * 5000)
@example("a:\udc80")
def test_any_text_gives_a_usable_address_or_a_refusal(text):
    try:
        host, port = discovery.parse(text)
    except ValueError as error:
        assert "is malformed" in str(error)
    else:
        assert host.isascii() and host.isprintable() and 0 <= port < 2**16
        assert discovery.parse(addresses.address(host, port)) == (host, port)
