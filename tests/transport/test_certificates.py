import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from localray.transport import certificates, tokens

TOKEN, OTHER = b"a" * 32, b"b" * 32


def https_handshake(server, client, name):
    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as pool, near, far:
        pool.submit(lambda: server.wrap_socket(far, server_side=True).close())
        with client.wrap_socket(near, server_hostname=name) as secured:
            return secured.version()


def stock_client(token):
    context = ssl.create_default_context(cadata=certificates.authority(token))
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13 on.
    return context


def test_keys_differ_by_token_and_by_purpose():
    keys = [tokens.derive(token, purpose) for token in (TOKEN, OTHER) for purpose in "xy"]
    assert len(set(keys)) == 4 and keys[0] == tokens.derive(TOKEN, "x")
    with pytest.raises(ValueError, match="no token"):
        tokens.derive(b"", "x")


def test_every_host_makes_the_same_certificates():
    assert certificates.member(TOKEN) == certificates.member(TOKEN) != certificates.member(OTHER)
    assert certificates.authority(TOKEN) == certificates.authority(TOKEN)
    assert "PRIVATE" not in repr(certificates.member(TOKEN)) + certificates.authority(TOKEN)


@pytest.mark.parametrize("name", ["10.0.0.1", "::1", "head.example", "köln.example"])
def test_any_client_that_trusts_the_authority_accepts_the_https_server(name):
    server = certificates.https_server(TOKEN, ["10.0.0.1", "::1", "head.example", "köln.example"])
    assert https_handshake(server, stock_client(TOKEN), name) == "TLSv1.3"
    with pytest.raises(ssl.SSLCertVerificationError):
        https_handshake(server, stock_client(OTHER), name)


def test_our_https_client_checks_the_token_and_not_the_name():
    server = certificates.https_server(TOKEN, ["10.0.0.1"])
    assert https_handshake(server, certificates.https_client(TOKEN), "tunnel") == "TLSv1.3"
    with pytest.raises(ssl.SSLCertVerificationError):
        https_handshake(server, certificates.https_client(OTHER), "10.0.0.1")
