"""Grid and random search."""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from localray.filesystems import files
from localray.training.checks import check_count
from localray.tune.search import space
from localray.tune.search.samplers import seed_from
from localray.tune.search.source import SearchAlgorithm, Suggestion, sample_count
from localray.tune.search.space import Config

if TYPE_CHECKING:
    from localray.tune.trial import Trial


class _Search(NamedTuple):
    whole: Config
    paths: list[space.Path]  # Of what varies.
    narrowed: list[Config]  # The space with each of the points to evaluate.
    free: int | None  # How often the whole space is walked after those. None is for ever.

    def walks(self) -> Iterator[Config]:
        yield from self.narrowed
        for _ in itertools.count() if self.free is None else range(self.free):
            yield self.whole


class BasicVariantGenerator(SearchAlgorithm):
    """Walks every grid `num_samples` times, drawing the other domains at random.

    The first samples take their values from `points_to_evaluate`. With `constant_grid_search`,
    the trials of one walk share their random values. A config depends only on the seed and its
    position, so a restored experiment draws what the uninterrupted one would have.
    """

    CKPT_FILE_TMPL = "basic-variant-state-{}.pkl"

    _searches: tuple[_Search, ...] = ()
    _points: Iterator[tuple[int, int, Config]] | None = None  # What follows `_position`.
    _current = 0  # The search that the latest config belongs to.
    _live: frozenset[str] = frozenset()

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
        self._run_seed = 0
        self._position = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_points": None}

    def prepare(
        self,
        param_space: Config | None,
        num_samples: int = 1,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        self._searches, self.total_samples, self._was_ended = (), 0, False
        self._run_seed = seed_from(self._seed)
        self._position = 0
        self._add_search({} if param_space is None else param_space, num_samples)

    def _add_experiment(self, experiment: Any) -> None:
        if self.experiments:
            self._add_search(experiment.config, experiment.num_samples)
        else:
            self.prepare(experiment.config, experiment.num_samples)

    def _add_search(self, whole: Config, num_samples: int) -> None:
        space.check(whole)
        samples = sample_count(num_samples)
        for preset in self._presets:
            _check_preset(whole, preset, ())
        narrowed = [space.merge(whole, preset) for preset in self._presets]
        free = None if samples is None else max(samples - len(narrowed), 0)
        if free is None or self.total_samples is None:
            self.total_samples = None
        else:
            self.total_samples += sum(map(space.grid_size, narrowed))
            self.total_samples += free * space.grid_size(whole)
        paths = [path for path, _ in space.variables(whole)]
        self._searches = (*self._searches, _Search(whole, paths, narrowed, free))
        self._points = None

    def _all_points(self) -> Iterator[tuple[int, int, Config]]:
        """Each point of each walk, after the numbers of its search and of that walk."""
        walks = (
            (number, walked)
            for number, search in enumerate(self._searches)
            for walked in search.walks()
        )
        for walk, (number, walked) in enumerate(walks):
            for point in space.grid_points(walked):
                yield number, walk, point

    def next_config(self, trial_id: str) -> Suggestion | None:
        if self.is_finished():
            return None
        if self._points is None:
            self._points = itertools.islice(self._all_points(), self._position, None)
        self._current, walk, point = next(self._points)
        draw = walk if self._constant_grid_search else self._position
        self._position += 1
        config = space.resolve(space.merge(point, {}), seed=f"{self._run_seed}/{draw}")
        varied = space.varied(config, self._searches[self._current].paths)
        return Suggestion(config, varied, {"seed": self._run_seed})

    def is_finished(self) -> bool:
        total = self.total_samples
        return self._was_ended or (total is not None and self._position >= total)

    def resume(self, trials: Sequence[Trial], state: Any = None) -> None:
        # Trials that were handed to the controller directly have no memo, and are not ours.
        memos = [trial.search_memo for trial in trials if trial.search_memo]
        if memos:
            self._go_to(len(memos), memos[0])

    def _go_to(self, position: int, memo: Any) -> None:
        self._run_seed, self._position, self._points = memo["seed"], position, None

    # For driving it by hand

    def next_trial(self) -> Trial | None:
        if self.max_concurrent and len(self._live) >= self.max_concurrent:
            return None
        trial = super().next_trial()
        if trial is not None and self.max_concurrent:
            self._live |= {trial.trial_id}
        return trial

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self._live -= {trial_id}

    def _last_place(self) -> tuple[Any, int]:
        return self.experiments[self._current], self._position - 1

    def save_to_dir(self, dirpath: str, session_str: str = "default") -> None:
        """Write the added experiments and the position in them to a file there."""
        import cloudpickle

        path = Path(dirpath, self.CKPT_FILE_TMPL.format(session_str))
        files.write(str(path), cloudpickle.dumps(self.__getstate__()))

    def has_checkpoint(self, dirpath: str) -> bool:
        """Whether `save_to_dir` has written a file there."""
        return any(Path(dirpath).glob(self.CKPT_FILE_TMPL.format("*")))

    def restore_from_dir(self, dirpath: str) -> None:
        """Go on from the newest file that `save_to_dir` wrote there."""
        if not self.has_checkpoint(dirpath):
            raise RuntimeError(f"{dirpath} has no search written by save_to_dir().")
        newest = max(Path(dirpath).glob(self.CKPT_FILE_TMPL.format("*")), key=os.path.getmtime)
        vars(self).update(pickle.loads(newest.read_bytes()))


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
