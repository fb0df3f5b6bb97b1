"""Where a worker's thread is, and for how long it has been there."""

from __future__ import annotations

import os
import re
import sys
import time
import traceback
from types import CodeType, FrameType

from localray.train.messages import Stillness

# A thread whose innermost frame is in one of these files waits for other ranks, or may.
_COLLECTIVE_FILES = re.compile(
    r"/(torch/(distributed/|nn/parallel/|autograd/graph\.py)|localray/util/collective"
    r"|xgboost/(collective|core)\.py|lightgbm/basic\.py)"
)
_WAITING_FILES = re.compile(r"/(threading|queue|selectors|socket)\.py$")
_OWN_WORKER = os.path.join(os.path.dirname(__file__), "worker", "")
_FRAMES_SHOWN = 12


class Watch:
    """Samples a thread. It costs the thread nothing between samples."""

    def __init__(self) -> None:
        self._place: object = None
        self._since = time.monotonic()

    def sample(self, thread: int | None, reports: int) -> Stillness:
        frame = _innermost(thread)
        collective = _collective(frame)
        # A busy loop is nearly always sampled in its slowest call, so equal lines do not prove that
        # the thread is stuck. Each call has a frame of its own, which tells two calls apart.
        # Keeping that frame alive costs little while the thread is in a collective.
        place = reports, _lines(frame), frame if collective else None
        if place != self._place:
            self._place, self._since = place, time.monotonic()
        return Stillness(time.monotonic() - self._since, collective)


def describe(thread: int | None) -> str:
    """The user's part of a thread's stack, innermost frame last."""
    if (frame := sys._current_frames().get(thread or 0)) is None:
        return "  (none)"
    frames = list(traceback.extract_stack(frame))
    own = [each.filename.startswith(_OWN_WORKER) for each in frames]
    start = own.index(True) if True in own else 0
    while start < len(frames) - 1 and own[start]:
        start += 1
    end = own.index(True, start + 1) if True in own[start + 1 :] else len(frames)
    return "".join(traceback.format_list(frames[start:end][-_FRAMES_SHOWN:])).rstrip()


def _innermost(thread: int | None) -> FrameType | None:
    frame = sys._current_frames().get(thread or 0)
    while frame and frame.f_back and _WAITING_FILES.search(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _collective(frame: FrameType | None) -> str | None:
    if frame is None or not _COLLECTIVE_FILES.search(frame.f_code.co_filename):
        return None
    name = frame.f_code.co_name
    return "backward" if "backward" in name else name


def _lines(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    return [(each.f_code, line) for each, line in traceback.walk_stack(frame)] if frame else []
