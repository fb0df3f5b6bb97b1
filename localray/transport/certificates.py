"""The certificates that follow from a cluster's token. Nobody makes, copies or renews one.

Each private key is derived from the token, so only those who hold the token can use one. The
certificates never expire, since hosts share no clock. A new token replaces them all.

`cryptography` is slow to import, so this module is imported only where a certificate is made.
"""

import ipaddress
import ssl
from collections.abc import Iterable
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from localray.protocol.specs import Identity
from localray.transport import tls, tokens

_MEMBER, _AUTHORITY, _SERVER = "localray member", "localray HTTPS authority", "localray HTTPS"
_FIRST_DAY = datetime(1970, 1, 1)
_LAST_DAY = datetime(9999, 12, 31, 23, 59, 59)  # RFC 5280's date for "it does not expire".


def member(token: bytes) -> Identity:
    """What every process of the cluster shows to its peers, and the only thing that it accepts."""
    key = _key(token, _MEMBER)
    return _identity(key, _draft(_MEMBER, key, _MEMBER, key).sign(key, None))


def authority(token: bytes) -> str:
    """The certificate, as PEM, that an HTTPS client must trust. It is no secret."""
    key = _key(token, _AUTHORITY)
    draft = _draft(_AUTHORITY, key, _AUTHORITY, key)
    return draft.sign(key, None).public_bytes(Encoding.PEM).decode()


def https_server(token: bytes, hosts: Iterable[str]) -> ssl.SSLContext:
    """For a server that clients may call by any of these names and IP addresses."""
    key, signer = _key(token, _SERVER), _key(token, _AUTHORITY)
    names = x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys(hosts)))
    draft = _draft(_SERVER, key, _AUTHORITY, signer).add_extension(names, critical=False)
    draft = draft.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
    context = tls.new_context(ssl.PROTOCOL_TLS_SERVER)
    tls.load_identity(context, _identity(key, draft.sign(signer, None)))
    return context


def https_client(token: bytes) -> ssl.SSLContext:
    """Accepts only a server that holds the token, under any name, so that tunnels work too."""
    context = tls.new_context(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority(token))
    return context


def _key(token: bytes, holder: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(tokens.derive(token, holder))


def _draft(
    subject: str, key: Ed25519PrivateKey, issuer: str, issuer_key: Ed25519PrivateKey
) -> x509.CertificateBuilder:
    """Nothing in it is random, nor in an Ed25519 signature, so all hosts make the same bytes."""
    is_authority = subject == _AUTHORITY
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_name(subject))
        .issuer_name(_name(issuer))
        .public_key(key.public_key())
        .serial_number(int.from_bytes(own_id.digest[:16], "big"))
        .not_valid_before(_FIRST_DAY)
        .not_valid_after(_LAST_DAY)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(own_id, critical=False)
        .add_extension(issuer_id, critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _identity(key: Ed25519PrivateKey, certificate: x509.Certificate) -> Identity:
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Identity(certificate.public_bytes(Encoding.PEM), secret)
