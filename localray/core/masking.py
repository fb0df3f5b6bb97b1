"""Replaces a job's secrets in what is stored or shown of it."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

MASK = b"***"

_SHORTEST_LINE = 8  # A shorter line of a secret, such as a brace of JSON, gives nothing away.


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = set()
        for secret in filter(str.strip, secrets):
            # `repr` escapes some characters, and a task's lines each get a prefix on their way.
            lines = (line.strip() for line in secret.splitlines())
            forms |= {secret.strip(), repr(secret)[1:-1]}
            forms |= {line for line in lines if len(line) >= _SHORTEST_LINE}
        self._forms = sorted((form.encode() for form in forms), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)) or b"(?!)")
        self._held = b""

    def data(self, value: Any) -> Any:
        """A copy of a text, or of JSON data, with its texts masked."""
        if isinstance(value, str):
            return self._pattern.sub(MASK, value.encode(errors="replace")).decode()
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        return list(map(self.data, value)) if isinstance(value, list) else value

    def json(self, encoded: bytes | str) -> bytes:
        return msgspec.json.encode(self.data(msgspec.json.decode(encoded)))

    def feed(self, piece: bytes, *, is_last: bool = False) -> bytes:
        """The next piece of a stream. An end that may begin a secret is held back for now."""
        if not self._forms:
            return piece
        data = self._held + piece
        cut = len(data) if is_last else self._start_of_unfinished(data)
        for match in self._pattern.finditer(data):
            if match.start() < cut < match.end():
                cut = match.start()
        self._held = data[cut:]
        return self._pattern.sub(MASK, data[:cut])

    def _start_of_unfinished(self, data: bytes) -> int:
        for start in range(max(0, len(data) - len(self._forms[0]) + 1), len(data)):
            end = data[start:]
            if any(form.startswith(end) and form != end for form in self._forms):
                return start
        return len(data)
