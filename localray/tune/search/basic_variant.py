"""Grid and random search."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from localray.tune.objective import check_count
from localray.tune.search import space
from localray.tune.search.sample import seed_from
from localray.tune.search.source import SearchAlgorithm, Suggestion, sample_count
from localray.tune.search.space import Config

if TYPE_CHECKING:
    from localray.tune.trial import Trial


class BasicVariantGenerator(SearchAlgorithm):
    """Walks every grid `num_samples` times, drawing the other domains at random.

    The first samples take their values from `points_to_evaluate`. With `constant_grid_search`,
    the trials of one walk share their random values. A config depends only on the seed and its
    position, so a restored experiment draws what the uninterrupted one would have.
    """

    def __init__(
        self,
        points_to_evaluate: list[Config] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        check_count("max_concurrent", max_concurrent, at_least=0)
        self._presets = check_points(points_to_evaluate)
        self.max_concurrent = max_concurrent or None
        self._constant_grid_search = constant_grid_search
        self._seed = None if random_state is None else seed_from(random_state)
        self._arguments = (self._presets, max_concurrent, constant_grid_search, self._seed), {}
        self.experiments: list[Any] = []
        self._run_seed = 0
        self._paths: list[space.Path] = []
        self._points: Iterator[tuple[int, Config]] = iter(())
        self._position = 0

    def add_configurations(self, experiments: Any) -> None:
        """Search the space of an Experiment, or of a list that holds one."""
        added = list(experiments) if isinstance(experiments, list | tuple) else [experiments]
        if len(self.experiments) + len(added) != 1:
            raise ValueError("A search runs exactly one Experiment. Run them one after another.")
        self.experiments = added
        self.prepare(added[0].config, added[0].num_samples)

    def prepare(
        self,
        param_space: Config | None,
        num_samples: int = 1,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        whole = {} if param_space is None else param_space
        space.check(whole)
        samples = sample_count(num_samples)
        for preset in self._presets:
            _check_preset(whole, preset, ())
        narrowed = [space.merge(whole, preset) for preset in self._presets]
        if samples is None:
            self.total_samples = None
            rest = itertools.repeat(whole)
        else:
            free = max(samples - len(narrowed), 0)
            self.total_samples = sum(map(space.grid_size, narrowed)) + free * space.grid_size(whole)
            rest = itertools.repeat(whole, free)
        self._points = (
            (walk, point)
            for walk, walked in enumerate(itertools.chain(narrowed, rest))
            for point in space.grid_points(walked)
        )
        self._paths = [path for path, _ in space.variables(whole)]
        self._run_seed = seed_from(self._seed)
        self._position = 0

    def next_config(self, trial_id: str) -> Suggestion | None:
        if self.is_finished():
            return None
        walk, point = next(self._points)
        draw = walk if self._constant_grid_search else self._position
        self._position += 1
        config = space.resolve(space.merge(point, {}), seed=f"{self._run_seed}/{draw}")
        return Suggestion(config, space.varied(config, self._paths), {"seed": self._run_seed})

    def is_finished(self) -> bool:
        return self.total_samples is not None and self._position >= self.total_samples

    def resume(self, trials: Sequence[Trial], state: Any = None) -> None:
        # Trials that were handed to the controller directly have no memo, and are not ours.
        memos = [trial.search_memo for trial in trials if trial.search_memo]
        if memos:
            self._run_seed = memos[0]["seed"]
        self._position = len(memos)
        self._points = itertools.islice(self._points, len(memos), None)


def check_points(points: list[Config] | None) -> list[Config]:
    if points is None:
        return []
    if not isinstance(points, list | tuple) or not all(isinstance(p, dict) for p in points):
        raise TypeError(f"points_to_evaluate must be a list of dicts, but got {points!r}.")
    return list(points)


def _check_preset(node: Config, preset: Config, path: space.Path) -> None:
    for key, value in preset.items():
        if key not in node:
            raise ValueError(
                f"points_to_evaluate sets {space.name_of((*path, key))!r}, "
                "which is not in param_space."
            )
        if isinstance(value, dict) and isinstance(node[key], dict) and not space.is_grid(node[key]):
            _check_preset(node[key], value, (*path, key))
