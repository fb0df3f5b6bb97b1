"""Results as pandas frames, with nested keys as columns such as "config/lr"."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from localray.core.optional import require
from localray.training.nested import flatten


def to_frame(results: Iterable[dict[str, Any]], columns: Iterable[Any] = ()) -> Any:
    """It has `columns`, which are flattened names, even if no result has them."""
    delimiter = os.environ.get("TUNE_RESULT_DELIM") or "/"
    rows = [flatten(result, delimiter) for result in results]
    frame = require("pandas", "Tune's data frames", extra="tune").DataFrame(rows)
    names = (n.replace("/", delimiter) if isinstance(n, str) else n for n in dict.fromkeys(columns))
    missing = [name for name in names if name not in frame]
    return frame.reindex(columns=[*frame, *missing]) if missing else frame
