"""Where the records of CSV text end, which is not at every line break."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, TextIO

from localray.data.io import lines


class Records:
    def __init__(self, parse_options: Any) -> None:
        self._quote: str = parse_options.quote_char or ""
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
        last = deque(self._quoted.finditer(text), maxlen=1) if self._quote in text else None
        return last[0][0] if last and last[0]["open"] is not None else None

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
