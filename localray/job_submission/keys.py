"""The key of the REST API, and the proof by which a server shows that it has the key already."""

import hashlib
import hmac
from contextlib import suppress

from localray.transport import discovery, tokens

CHALLENGE, PROOF = "X-Localray-Challenge", "X-Localray-Proof"  # Headers.


def key_of(token: bytes) -> str:
    return tokens.derive(token, "the Jobs API").hex()


def proof(token: bytes, challenge: str) -> str:
    secret = tokens.derive(token, "the Jobs server's proof")
    return hmac.new(secret, challenge.encode(errors="replace"), hashlib.sha256).hexdigest()


def known_tokens() -> list[bytes]:
    """Those of the clusters that run here, newest first, and then this user's own."""
    found = []
    for launched in discovery.running():
        with suppress(OSError):  # It has just ended.
            found.append(discovery.read_access(launched.directory).token)
    return list(dict.fromkeys(filter(None, [*found, tokens.load()])))
