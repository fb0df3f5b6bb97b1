"""Results as pandas frames, with nested keys as columns such as "config/lr"."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from localray.tune.errors import require
from localray.tune.nested import flatten


def to_frame(results: Iterable[dict[str, Any]]) -> Any:
    delimiter = os.environ.get("TUNE_RESULT_DELIM") or "/"
    rows = [flatten(result, delimiter) for result in results]
    return require("pandas", "Tune's data frames").DataFrame(rows)
