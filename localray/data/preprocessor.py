"""The base of transforms that learn their parameters from a Dataset."""

from __future__ import annotations

import base64
import enum
import pickle
import warnings
from typing import TYPE_CHECKING, Any

import localray
from localray.data import blocks

if TYPE_CHECKING:
    from localray.data.dataset import Dataset

_METHODS = {
    "pyarrow": "_transform_arrow",
    "pandas": "_transform_pandas",
    "numpy": "_transform_numpy",
}


class PreprocessorNotFittedException(RuntimeError):
    """A preprocessor was asked to transform before it was fitted."""


class Preprocessor:
    """Learns from one Dataset in `fit`, and then transforms any Dataset or batch.

    A subclass defines `_fit`, which stores what it learns in attributes whose names end with an
    underscore, or else sets `_is_fittable = False`. It also defines `_transform_pandas`,
    `_transform_numpy` or `_transform_arrow`.
    """

    class FitStatus(str, enum.Enum):
        """Whether a preprocessor is ready. Only a Chain can be partially fitted."""

        NOT_FITTABLE = "NOT_FITTABLE"
        NOT_FITTED = "NOT_FITTED"
        PARTIALLY_FITTED = "PARTIALLY_FITTED"
        FITTED = "FITTED"

    _is_fittable = True
    _fitted = False

    def __init__(self) -> None:
        self.stats_: dict[str, Any] = {}

    def fit_status(self) -> Preprocessor.FitStatus:
        """Whether it needs `fit`, and has had it."""
        if not self._is_fittable:
            return self.FitStatus.NOT_FITTABLE
        is_fitted = self._fitted or self.has_stats()
        return self.FitStatus.FITTED if is_fitted else self.FitStatus.NOT_FITTED

    def has_stats(self) -> bool:
        """Whether `stats_` holds anything."""
        return len(getattr(self, "stats_", ())) > 0

    def fit(self, ds: Dataset) -> Preprocessor:
        """Learn from `ds`, in place of what was learnt before. Returns this preprocessor."""
        status = self.fit_status()
        if status is self.FitStatus.NOT_FITTABLE:
            return self
        if status is not self.FitStatus.NOT_FITTED:
            warnings.warn(
                f"`fit` has already been called on {self!r}. What it learnt is overwritten.",
                stacklevel=2,
            )
        self._fitted, self.stats_ = False, {}
        self._fit(ds)
        self._fitted = True
        return self

    def fit_transform(
        self,
        ds: Dataset,
        *,
        transform_num_cpus: float | None = None,
        transform_memory: float | None = None,
        transform_batch_size: int | None = None,
        transform_concurrency: int | None = None,
    ) -> Dataset:
        """`fit`, and then `transform` with these options."""
        return self.fit(ds).transform(
            ds,
            batch_size=transform_batch_size,
            num_cpus=transform_num_cpus,
            memory=transform_memory,
            concurrency=transform_concurrency,
        )

    def transform(
        self,
        ds: Dataset,
        *,
        batch_size: int | None = None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: int | None = None,
    ) -> Dataset:
        """The Dataset with this transform as a further step. The options are `map_batches`'s."""
        self._check_fitted("transform")
        return self._transform(
            ds, batch_size=batch_size, num_cpus=num_cpus, memory=memory, concurrency=concurrency
        )

    def transform_batch(self, data: Any) -> Any:
        """Transform a DataFrame, an Arrow table or a dict of arrays in this process."""
        self._check_fitted("transform_batch")
        return self._transform_batch(data)

    @classmethod
    def preferred_batch_format(cls) -> str:
        """The format for a Dataset's batches, if a subclass defines methods for several."""
        return "pandas"

    def get_input_columns(self) -> list[str]:
        """The columns that it reads."""
        return list(getattr(self, "columns", ()))

    def get_output_columns(self) -> list[str]:
        """The columns that it writes."""
        return list(getattr(self, "output_columns", ()))

    def serialize(self) -> str:
        """The preprocessor as text, which is a pickle."""
        return base64.b64encode(localray.cloudpickle.dumps(self)).decode("ascii")

    @staticmethod
    def deserialize(serialized: str | bytes) -> Preprocessor:
        """The inverse of `serialize`. Like any pickle, the text can run code."""
        preprocessor: Preprocessor = pickle.loads(base64.b64decode(serialized))
        return preprocessor

    def _fit(self, ds: Dataset) -> Any:
        raise NotImplementedError(
            f"{type(self).__name__} must define _fit(ds), or set _is_fittable = False."
        )

    def _transform(self, ds: Dataset, **options: Any) -> Dataset:
        batch_format = self._formats()[0]
        # The step runs later, and must not see what another call of `fit` has learnt by then.
        method = getattr(self.deserialize(self.serialize()), _METHODS[batch_format])

        def transform(batch: Any) -> Any:
            return method(batch)

        transform.__name__ = type(self).__name__
        return ds.map_batches(
            transform, batch_format=batch_format, zero_copy_batch=False, **options
        )

    def _transform_batch(self, data: Any) -> Any:
        given = "pandas" if blocks.is_frame(data) else "numpy" if type(data) is dict else "pyarrow"
        formats = self._formats()
        if given not in formats:
            given = "pandas" if "pandas" in formats else formats[0]
            data = blocks.to_batch(blocks.from_batch(data), given, writable=True)
        return getattr(self, _METHODS[given])(data)

    def _formats(self) -> list[str]:
        """Those of the nearest class that defines any, with the preferred one first."""
        for cls in type(self).__mro__:
            if formats := [name for name, method in _METHODS.items() if method in vars(cls)]:
                return sorted(formats, key=lambda name: name != self.preferred_batch_format())
        raise NotImplementedError(
            f"{type(self).__name__} must define _transform_pandas, _transform_numpy or "
            "_transform_arrow."
        )

    def _check_fitted(self, method: str) -> None:
        if self.fit_status() in (self.FitStatus.NOT_FITTED, self.FitStatus.PARTIALLY_FITTED):
            raise PreprocessorNotFittedException(
                f"`fit` must be called before `{method}`. fit_transform() does both."
            )
