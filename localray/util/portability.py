"""Lets a library tell the portability check of its own additions to Ray."""

from __future__ import annotations

from localray.client import portability


def note_unportable(text: str, *, only_direct: bool = False) -> None:
    """Have the portability check warn with `text`, which should name a use and its remedy.

    Nothing shows unless the driver has the check on. With `only_direct`, nothing shows either if
    localray's own code has called the function that calls this.
    """
    portability.note_text(text, only_direct)
