"""TLS 1.3 between hosts."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from localray.core import shortages
from localray.protocol.specs import Identity


def new_context(side: int) -> ssl.SSLContext:
    """It trusts nobody yet. Peers are known by their keys, so their names are not checked."""
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    return context


def load_identity(context: ssl.SSLContext, identity: Identity) -> None:
    with _as_path(identity.certificate) as certificate, _as_path(identity.key) as key:
        shortages.with_descriptors(lambda: context.load_cert_chain(certificate, key))


@contextmanager
def _as_path(text: bytes) -> Iterator[str]:
    """`ssl` reads keys only from files. A pipe leaves nothing behind, even if we are killed."""
    read_end, write_end = shortages.with_descriptors(os.pipe)
    with open(read_end, "rb", 0):
        with open(write_end, "wb") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{read_end}"
