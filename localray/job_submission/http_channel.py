"""The way to the Jobs API through a URL."""

from __future__ import annotations

import hmac
import http.client
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from localray.core.lazy import HAND_OFF
from localray.exceptions import AuthenticationError
from localray.job_submission import keys
from localray.job_submission.channels import TIMEOUT, Channel
from localray.protocol.messages import JobAnswer

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_CONNECT_TIMEOUT = 10.0
_RAYS_KEY = "RAY_AUTH_TOKEN"


class HttpChannel(Channel):
    def __init__(
        self,
        url: str,
        headers: Mapping[str, Any],
        cookies: Mapping[str, Any],
        verify: str | bool | None,
    ) -> None:
        super().__init__(url.rstrip("/"))
        self._url = urlsplit(self.address)
        if not self._url.hostname or self._url.port == 0:  # Reading the port checks it.
            raise ValueError(f"{url!r} is malformed. Give a URL such as http://127.0.0.1:8265.")
        self._headers = {name.title(): str(value) for name, value in headers.items()}
        if cookies:
            self._headers["Cookie"] = "; ".join(f"{name}={it}" for name, it in cookies.items())
        self._verify = verify
        self._context: ssl.SSLContext | None = None  # The one that has accepted this server.
        self._authorization: str | None = None

    def exchange(self, method: str, path: str, body: bytes) -> JobAnswer:
        try:
            self._authorization = self._authorization or self._choose_authorization()
            headers = {"Authorization": self._authorization}
            response, content = self._send(method, path, body, headers)
        except AuthenticationError:
            raise
        except (OSError, http.client.HTTPException) as error:
            self._authorization = None  # Another program may have the port next time.
            raise ConnectionError(
                f"Failed to connect to the Jobs API at {self.address}: {error}. `localray start "
                "--head` serves it. For any other cluster, give its own address or none."
            ) from None
        return JobAnswer(response.status, content)

    def _choose_authorization(self) -> str:
        """Our own key goes only to a server that proves to have it, and never in the open."""
        if given := self._headers.get("Authorization"):
            return given
        challenge = os.urandom(16).hex()
        response, _ = self._send("GET", "/api/version", b"", {keys.CHALLENGE: challenge})
        if not (proof := response.getheader(keys.PROOF)):
            raise AuthenticationError(
                f"The server at {self.address} is not localray's Jobs API. Check the URL. If it is "
                f"Ray's, use Ray's client. {HAND_OFF}"
            )
        if self._url.scheme == "http" and self._url.hostname not in _LOOPBACK:
            raise AuthenticationError(
                f"The key would travel to {self.address} as plain text. Use https://, a tunnel to "
                "127.0.0.1, or the cluster's own address."
            )
        for token in keys.known_tokens():
            if hmac.compare_digest(proof.encode(), keys.proof(token, challenge).encode()):
                return f"Bearer {keys.key_of(token)}"
        if key := os.environ.get(_RAYS_KEY):
            return f"Bearer {key.strip()}"
        raise AuthenticationError(
            f"The Jobs API at {self.address} asks for a key. Set {_RAYS_KEY} to what `localray job "
            "key` prints on its head, or copy the head's token to this machine."
        )

    def _send(
        self, method: str, path: str, body: bytes, headers: dict[str, str]
    ) -> tuple[http.client.HTTPResponse, bytes]:
        with closing(self._connect()) as connection:
            connection.sock.settimeout(TIMEOUT)
            connection.request(method, self._url.path + path, body or None, self._headers | headers)
            with connection.getresponse() as response:
                return response, response.read()

    def _connect(self) -> http.client.HTTPConnection:
        host, port = self._url.hostname or "", self._url.port
        if self._url.scheme == "http":
            plain = http.client.HTTPConnection(host, port, _CONNECT_TIMEOUT)
            plain.connect()
            return plain
        for context in [self._context] if self._context else self._contexts():
            secure = http.client.HTTPSConnection(
                host, port, timeout=_CONNECT_TIMEOUT, context=context
            )
            try:
                secure.connect()
            except ssl.SSLCertVerificationError as error:
                secure.close()
                cause = error.verify_message
            else:
                self._context = context
                return secure
        raise AuthenticationError(
            f"The certificate of {self.address} is not trusted: {cause}. Copy the head's token to "
            "this machine, or give as `verify` a file with what `localray job certificate` prints."
        )

    def _contexts(self) -> Iterator[ssl.SSLContext]:
        if isinstance(self._verify, str):
            if os.path.isdir(self._verify):
                yield ssl.create_default_context(capath=self._verify)
            else:
                yield ssl.create_default_context(cafile=self._verify)
            return
        context = ssl.create_default_context()
        if self._verify is False:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        else:
            from localray.transport import certificates

            yield from map(certificates.https_client, keys.known_tokens())
        yield context  # A proxy may stand in front, with a certificate that the system trusts.
