"""Several preprocessors as one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from localray.data.preprocessor import Preprocessor

if TYPE_CHECKING:
    from localray.data.dataset import Dataset


class Chain(Preprocessor):
    """Applies its preprocessors in turn. Each is fitted to what those before it give."""

    def __init__(self, *preprocessors: Preprocessor) -> None:
        super().__init__()
        for each in preprocessors:
            if not isinstance(each, Preprocessor):
                raise TypeError(f"Chain takes preprocessors as separate arguments, not {each!r}.")
        self.preprocessors = preprocessors

    def fit_status(self) -> Preprocessor.FitStatus:
        """The status that all its fittable preprocessors have, or else PARTIALLY_FITTED."""
        found = {each.fit_status() for each in self.preprocessors} - {self.FitStatus.NOT_FITTABLE}
        if len(found) > 1:
            return self.FitStatus.PARTIALLY_FITTED
        return found.pop() if found else self.FitStatus.NOT_FITTABLE

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self.preprocessors))})"

    def _fit(self, ds: Dataset) -> None:
        for each in self.preprocessors:
            ds = each.fit_transform(ds)

    def _transform(self, ds: Dataset, **options: Any) -> Dataset:
        for each in self.preprocessors:
            ds = each.transform(ds, **options)
        return ds

    def _transform_batch(self, data: Any) -> Any:
        for each in self.preprocessors:
            data = each.transform_batch(data)
        return data
