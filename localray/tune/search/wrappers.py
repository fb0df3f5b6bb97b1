"""Searchers that change how often another one is asked."""

from __future__ import annotations

import math
import statistics
from typing import Any

from localray.training.checks import check_count
from localray.training.scores import as_float
from localray.tune.saving import decode, encode
from localray.tune.search import space
from localray.tune.search.basic_variant import BasicVariantGenerator
from localray.tune.search.searcher import Result, Searcher
from localray.tune.search.source import tell_properties
from localray.tune.search.space import Config
from localray.tune.trainable.runners import DEFAULT_METRIC

TRIAL_INDEX = "__trial_index__"


class _NotASearcherError(TypeError, RuntimeError):
    pass


class _Wrapper(Searcher):
    _books: dict[str, Any]  # All of the wrapper's own state, as JSON.

    def __init__(self, searcher: Searcher) -> None:
        if not isinstance(searcher, Searcher):
            raise _NotASearcherError(
                f"{type(self).__name__} wraps a Searcher, but got {searcher!r}. To limit grid "
                "or random search, set TuneConfig(max_concurrent_trials=...)."
            )
        self.searcher = searcher

    @property
    def metric(self) -> Any:
        return self.searcher.metric

    @property
    def _walks_grids(self) -> bool:  # type: ignore[override]
        return self.searcher._walks_grids

    @property
    def mode(self) -> Any:
        return self.searcher.mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        return tell_properties(self.searcher, metric, mode, config, spec)

    def add_evaluated_point(self, *args: Any, **kwargs: Any) -> None:
        self.searcher.add_evaluated_point(*args, **kwargs)

    def save(self, checkpoint_path: str) -> None:
        self.searcher.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        self.searcher.restore(checkpoint_path)

    def restore_from_dir(self, checkpoint_dir: str) -> None:
        self.searcher.restore_from_dir(checkpoint_dir)

    def _snapshot(self) -> Any:
        inner = self.searcher._snapshot()
        return None if inner is None else {"inner": inner, "books": encode(self._books)}

    def _load_snapshot(self, snapshot: Any) -> None:
        self.searcher._load_snapshot(snapshot["inner"])
        self._books = decode(snapshot["books"])


class ConcurrencyLimiter(_Wrapper):
    """Keeps at most `max_concurrent` of a searcher's trials unfinished.

    With `batch`, it suggests that many, and then no more until all of them have ended.
    """

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        super().__init__(searcher)
        ConcurrencyLimiter.set_max_concurrency(self, max_concurrent)
        self.batch = batch
        self._books = {"live": [], "in_batch": 0}

    @property
    def live_trials(self) -> set[str]:
        """The ids of the trials that it has suggested, and that have not ended."""
        return set(self._books["live"])

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        check_count("max_concurrent", max_concurrent, at_least=1)
        self.max_concurrent = max_concurrent
        self._limits_itself = self.searcher.set_max_concurrency(max_concurrent)
        return True

    def suggest(self, trial_id: str) -> Config | str | None:
        taken = self._books["in_batch"] if self.batch else len(self._books["live"])
        if taken >= self.max_concurrent and not self._limits_itself:
            return None
        config = self.searcher.suggest(trial_id)
        if isinstance(config, dict):
            self._admit(trial_id)
        return config

    def _admit(self, trial_id: str) -> None:
        self._books["live"].append(trial_id)
        self._books["in_batch"] += 1

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: Result | None = None, error: bool = False
    ) -> None:
        live = self._books["live"]
        if trial_id not in live:
            return
        live.remove(trial_id)
        if not live:
            self._books["in_batch"] = 0
        self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def _memo(self, trial_id: str) -> Any:
        return self.searcher._memo(trial_id)

    def _adopt(self, trial_id: str, config: Config, memo: Any) -> bool:
        adopted = self.searcher._adopt(trial_id, config, memo)
        if adopted:
            self._admit(trial_id)
        return adopted


class _Variants(Searcher):
    """Grid and random search as a searcher, which walks its grids for as long as it is asked."""

    _walks_grids = True

    def __init__(self, generator: BasicVariantGenerator) -> None:
        if generator.max_concurrent:
            raise ValueError(
                "The max_concurrent of a BasicVariantGenerator does not hold within a Repeater. "
                "Set TuneConfig(max_concurrent_trials=...)."
            )
        self._generator = generator
        self._last_memo: Any = None

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        self._generator.prepare(config, num_samples=-1)
        return True

    def suggest(self, trial_id: str) -> Config | str | None:
        if (suggestion := self._generator.next_config(trial_id)) is None:
            return self.FINISHED
        self._last_memo = suggestion.memo
        return suggestion.config

    def _snapshot(self) -> Any:
        return None

    def _memo(self, trial_id: str) -> Any:
        return self._last_memo

    def _adopt(self, trial_id: str, config: Config, memo: Any) -> bool:
        self._generator._go_to(self._generator._position + 1, memo)
        return True


class Repeater(_Wrapper):
    """Runs each of a searcher's configs `repeat` times, and tells it the mean of the metric.

    Every repetition counts towards `num_samples`. With `set_index`, the config says which one it
    is under `"__trial_index__"`.
    """

    def __init__(
        self, searcher: Searcher | BasicVariantGenerator, repeat: int = 1, set_index: bool = True
    ) -> None:
        super().__init__(
            _Variants(searcher) if isinstance(searcher, BasicVariantGenerator) else searcher
        )
        check_count("repeat", repeat, at_least=1)
        self.repeat = repeat
        self._set_index = set_index
        # The searcher knows a group of repetitions by the id of its first trial.
        self._books = {"group": None, "config": None, "left": 0, "group_of": {}, "outcomes": {}}

    def suggest(self, trial_id: str) -> Config | str | None:
        if not self._books["left"]:
            config = self.searcher.suggest(trial_id)
            if not isinstance(config, dict):
                return config
            self._open_group(trial_id, config)
        index = self._join_group(trial_id)
        extra = {TRIAL_INDEX: index} if self._set_index else {}
        return space.merge(self._books["config"], extra)  # type: ignore[no-any-return]

    def _open_group(self, group: str | None, config: Config) -> None:
        self._books.update(group=group, config=config, left=self.repeat)
        if group is not None:
            self._books["outcomes"][group] = []

    def _join_group(self, trial_id: str) -> int:
        if self._books["group"] is not None:
            self._books["group_of"][trial_id] = self._books["group"]
        self._books["left"] -= 1
        return int(self.repeat - self._books["left"] - 1)

    def on_trial_complete(
        self, trial_id: str, result: Result | None = None, error: bool = False
    ) -> None:
        group = self._books["group_of"].pop(trial_id, None)
        if group is None:
            return
        names = self.metric if isinstance(self.metric, list) else [self.metric or DEFAULT_METRIC]
        outcomes = self._books["outcomes"][group]
        outcomes.append([None if error else as_float((result or {}).get(n)) for n in names])
        if len(outcomes) < self.repeat:
            return
        del self._books["outcomes"][group]
        columns = [
            [value for value in column if value is not None and not math.isnan(value)]
            for column in zip(*outcomes, strict=True)
        ]
        if all(columns):
            means = dict(zip(names, map(statistics.fmean, columns), strict=True))
            self.searcher.on_trial_complete(group, result=means, error=False)
        else:
            self.searcher.on_trial_complete(group, result=None, error=True)

    def _memo(self, trial_id: str) -> Any:
        return self.searcher._memo(trial_id) if trial_id == self._books["group"] else None

    def _adopt(self, trial_id: str, config: Config, memo: Any) -> bool:
        if not self._books["left"]:
            shared = {key: value for key, value in config.items() if key != TRIAL_INDEX}
            adopted = self.searcher._adopt(trial_id, shared, memo)
            self._open_group(trial_id if adopted else None, shared)
        self._join_group(trial_id)
        return True
