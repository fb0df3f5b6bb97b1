"""The portability check under pytest, which lays each finding at the door of a test."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Generator
from typing import Any

import pytest

from localray.client import portability
from localray.core.additions import PortabilityWarning


class PortabilityCheck:
    def __init__(self) -> None:
        self._inbox: deque[str] = deque()
        portability.inbox = self._inbox

    def pytest_unconfigure(self) -> None:
        portability.inbox = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        outcome = yield
        self._warn(item, outcome)

    pytest_runtest_teardown = pytest_runtest_call

    def _warn(self, item: pytest.Item, outcome: Any) -> None:
        """On the test's own thread, so that the filter "error" fails it."""
        findings = [self._inbox.popleft() for _ in range(len(self._inbox))]
        line = (item.location[1] or 0) + 1
        try:
            for text in dict.fromkeys(findings):
                warnings.warn_explicit(text, PortabilityWarning, str(item.path), line)
        except PortabilityWarning as error:
            if outcome.excinfo is None:
                outcome.force_exception(error)
