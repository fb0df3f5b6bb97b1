"""Keeps the progress bars of many workers readable, by letting them share the last line.

That takes only carriage returns, which notebooks understand too. Moving the cursor up to a block
of bars would write over whatever the driver itself had printed in the meantime.
"""

import re

from localray.protocol.messages import Output

_PERCENTAGE = re.compile(r"\d+%")
_MOST_NAMED = 4


class Bars:
    """The lines that workers are redrawing on one stream, the oldest first."""

    def __init__(self) -> None:
        self._latest: dict[str, str] = {}  # By source.

    def __len__(self) -> int:
        return len(self._latest)

    def __contains__(self, source: str) -> bool:
        return source in self._latest

    def take(self, output: Output) -> list[str]:
        """Note what is being redrawn, and return the lines that are there to stay."""
        lines = output.lines
        if lines and output.source in self._latest:
            del self._latest[output.source]
            if not lines[0].strip():
                lines = lines[1:]  # The bar has wiped itself out.
        if output.unfinished:
            self._latest[output.source] = output.unfinished
        return lines

    def line(self, columns: int) -> tuple[str, str] | None:
        """The oldest bar's source and text, with a word on the others, to fit in `columns`."""
        shown = [(source, bar.rstrip()) for source, bar in self._latest.items() if bar.strip()]
        if not shown:
            return None
        (source, text), *others = shown
        note = ""
        if others:
            found = (_PERCENTAGE.search(text) for _, text in others[:_MOST_NAMED])
            figures = "".join(f" {match[0]}" for match in found if match)
            note = f" (+{len(others)} more{figures and ':'}{figures})"
        room = max(0, columns - len(f"({source}) "))
        return source, (text[: max(0, room - len(note))] + note)[:room]
