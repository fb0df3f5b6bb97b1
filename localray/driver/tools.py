"""Joins a driver's debugger and coverage.py to its workers. Neither is imported unless used."""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from localray.client.client import Client
    from localray.debugging.merging import Merger
    from localray.protocol.messages import Prompt


def coverage_merger() -> Merger | None:
    """None unless coverage.py is measuring this process."""
    measurers = getattr(sys.modules.get("coverage"), "Coverage", None)
    if not (measurer := hasattr(measurers, "current") and measurers.current()):  # type: ignore[union-attr]
        return None
    from localray.debugging.merging import Merger

    return Merger(measurer)


def offer_terminal(client: Client) -> None:
    from localray.protocol.messages import Prompt

    client.control.handle(Prompt, partial(_on_first_prompt, client))


def _on_first_prompt(client: Client, prompt: Prompt) -> None:
    from localray.debugging.terminal import Terminal

    handler = Terminal(client).on_prompt
    client.control.handle(type(prompt), handler)
    handler(prompt)
