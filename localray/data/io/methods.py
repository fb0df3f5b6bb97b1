from __future__ import annotations

from typing import Any

import localray
from localray.data import blocks, exchange
from localray.data.methods.results import ResultMethods


class WriteMethods(ResultMethods):
    def to_pandas(self, limit: int | None = None) -> Any:
        """All rows as one DataFrame. More than `limit` are an error."""
        return blocks.to_frame(blocks.concatenate(self._all(limit)))

    def to_pandas_refs(self) -> list[localray.ObjectRef[Any]]:
        """The ref of a DataFrame for each block."""
        return exchange.frames_of(self._spans())
