"""Where the records of CSV text end, which is not at every line break."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, TextIO

from localray.data.io import lines

_TAIL = 2**16


class Records:
    def __init__(self, parse_options: Any) -> None:
        self._quote: str = parse_options.quote_char or ""
        self._has_escapes = bool(parse_options.escape_char)
        self._field_ends = f"{parse_options.delimiter}\r\n"
        self._delimiter = re.escape(parse_options.delimiter)
        self._quoted = re.compile("(?!)")  # It matches a quoted value.
        if self._quote:
            quote, escape = re.escape(self._quote), re.escape(parse_options.escape_char or "")
            plain = f"[^{quote}{escape}]*"
            escaped = f"{quote}{quote}|{escape}." if escape else quote * 2
            # Only a quote at the start of a field begins a value.
            begin = rf"{quote}(?<![^{self._delimiter}\r\n]{quote})"
            end = rf"(?:{quote}|(?P<open>\Z))"
            self._quoted = re.compile(rf"{begin}{plain}(?:(?:{escaped}){plain})*{end}", re.S)

    def unclosed(self, text: str) -> str | None:
        """The quoted value in which the text ends, if it does."""
        if not self._quote or self._ends_plainly(text):
            return None
        last = deque(self._quoted.finditer(text), maxlen=1)
        return last[0][0] if last and last[0]["open"] is not None else None

    def _ends_plainly(self, text: str) -> bool:
        """Whether the last quotes alone show that none is open, which spares a pass over all.

        An even run of quotes changes nothing. An odd one within a field cannot begin a value.
        """
        end = len(text)
        while end := text.rfind(self._quote, 0, end) + 1:
            start = end - 1
            while start and text[start - 1] == self._quote:
                start -= 1
            if self._has_escapes or len(text) - start > _TAIL:
                return False
            if (end - start) % 2:
                return bool(start) and text[start - 1] not in self._field_ends
            end = start
        return True

    def completed(self, text: str, stream: TextIO) -> str:
        """The text, and as many of the stream's lines as its last record needs."""
        parts = [text]
        value = is_open = self.unclosed(text)
        while is_open:
            if not (line := stream.readline()):
                raise ValueError(f"the quote that begins {value!r:.40} is never closed.")
            parts.append(line)
            is_open = self.unclosed(self._quote + line)
        return "".join(parts)

    def chunks(self, text: str, stream: TextIO) -> Iterator[str]:
        """The text and then the stream, in chunks of whole records."""
        while text := text + lines.more(stream):
            yield self.completed(text, stream)
            text = ""

    def without_blank_rows(self, data: bytes) -> bytes:
        """Spreadsheets save such a row as a line of delimiters."""
        filler = rf"[{self._delimiter} \t]+(?![^\r\n])"
        # A search for one literal character first is many times faster than for a class.
        ends = ("\n" if b"\n" in data else "\r").encode()
        if not re.search(ends + filler.encode(), data) and not re.match(filler.encode(), data):
            return data
        pattern = rf"({self._quoted.pattern})|(?<![^\r\n]){filler}"
        return re.sub(pattern.encode(), rb"\1", data, flags=re.S)
