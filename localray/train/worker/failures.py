"""Packs an exception for the driver."""

from __future__ import annotations

import os
import pickle
import traceback

from localray import cloudpickle
from localray.train.messages import Failed

_OWN = os.path.dirname(__file__)


def failure_of(error: BaseException) -> Failed:
    """What is not an Exception, or would not survive pickling, becomes a RuntimeError."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN):
        frames = frames.tb_next
    description = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = None
    if not isinstance(copy, Exception):
        copy = RuntimeError("".join(traceback.format_exception_only(error)).strip())
    return Failed(copy, description)
