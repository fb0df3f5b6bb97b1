"""The base of searchers, which propose configs one at a time and learn from the outcomes."""

from __future__ import annotations

import base64
import os
import pickle
import tempfile
import warnings
from pathlib import Path
from typing import Any

from localray.filesystems import files
from localray.filesystems.location import Location
from localray.training import codec
from localray.training.checks import check_metric, check_mode
from localray.tune.objective import Objective
from localray.tune.saving import Rebuildable
from localray.tune.search.space import Config, flatten
from localray.tune.trainable.runners import DEFAULT_METRIC

Result = dict[str, Any]


class NotReadyError(ValueError, RuntimeError):
    """A searcher lacks its space or its goal."""

    @classmethod
    def for_lack_of_space(cls, searcher: Searcher) -> NotReadyError:
        return cls(
            f"{type(searcher).__name__} has nothing to search. Put domains such as tune.uniform() "
            "in param_space, or pass it a `space`."
        )


class Searcher(Rebuildable):
    """Subclass this with `suggest` and `on_trial_complete`.

    A subclass is saved with its experiment through `save`, which pickles its attributes unless
    it is overridden.
    """

    FINISHED = "FINISHED"
    CKPT_FILE_TMPL = "searcher-state-{}.pkl"

    _metric: Any = None
    _mode: Any = None
    _walks_grids = False

    def __init__(
        self, metric: str | list[str] | None = None, mode: str | list[str] | None = None
    ) -> None:
        metrics = metric if isinstance(metric, list) else [metric]
        modes = mode if isinstance(mode, list) else [mode]
        for name in metrics:
            check_metric(name)
        for direction in modes:
            if direction != "obs" or modes is not mode:  # In a list, it means "only observed".
                check_mode(direction)
        if metric and mode and len(metrics) != len(modes):
            raise ValueError(f"Each metric needs one mode, but got {metric!r} and {mode!r}.")
        self._metric = metric
        self._mode = mode

    @property
    def metric(self) -> Any:
        """The name of the result to optimize, or a list of them."""
        return self._metric

    @property
    def mode(self) -> Any:
        """Whether to minimize or maximize: "min" or "max", or a list of those."""
        return self._mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        """Hear the experiment's goal and space. Returns whether it will search that space."""
        self._metric = self._metric or metric
        self._mode = self._mode or mode
        return False

    def _new_objective(self, metric: str | None, mode: str | None) -> Objective:
        try:
            return Objective(metric, mode, type(self).__name__)
        except ValueError as error:
            raise NotReadyError(*error.args) from None

    def suggest(self, trial_id: str) -> Config | str | None:
        """A config, None for "ask again later", or `Searcher.FINISHED`."""
        raise NotImplementedError(f"{type(self).__name__} must define suggest().")

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        """Hear a result of a trial that goes on."""

    def on_trial_complete(
        self, trial_id: str, result: Result | None = None, error: bool = False
    ) -> None:
        """Hear that a trial has ended, with its last result."""

    def add_evaluated_point(
        self,
        parameters: Config,
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        """Learn from a config that was evaluated elsewhere."""
        raise NotImplementedError(f"{type(self).__name__} cannot learn from outside points.")

    def add_evaluated_trials(self, trials_or_analysis: Any, metric: str | list[str]) -> None:
        """Learn from a trial, a list of them, or an ExperimentAnalysis."""
        trials = getattr(trials_or_analysis, "trials", trials_or_analysis)
        for trial in trials if isinstance(trials, list | tuple) else [trials]:
            result = flatten(trial.last_result or {})
            values: Any = [
                result.get(n) for n in (metric if isinstance(metric, list) else [metric])
            ]
            if trial.status == "TERMINATED" and None not in values:
                value = values if isinstance(metric, list) else values[0]
                self.add_evaluated_point(trial.config, value)

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        """Return True to limit concurrency yourself, in place of a ConcurrencyLimiter."""
        return False

    def get_state(self) -> dict[str, Any]:
        """What `save` pickles: by default, all attributes."""
        return dict(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what `get_state` returned."""
        vars(self).update(state)

    def save(self, checkpoint_path: str) -> None:
        """Write the searcher's state to this file."""
        import cloudpickle

        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.get_state()))

    def restore(self, checkpoint_path: str) -> None:
        """Load the file that `save` wrote."""
        self.set_state(pickle.loads(Path(checkpoint_path).read_bytes()))

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """`save` to a file named after `session_str`, which appears whole or not at all."""
        name = self.CKPT_FILE_TMPL.format(session_str)
        with files.replacing(os.path.join(checkpoint_dir, name)) as partial:
            self.save(partial)

    def restore_from_dir(self, checkpoint_dir: str) -> None:
        """Load the newest file that `save_to_dir` wrote there, or learn from an experiment."""
        saved = list(Path(checkpoint_dir).expanduser().glob(self.CKPT_FILE_TMPL.format("*")))
        if saved:
            self.restore(str(max(saved, key=os.path.getmtime)))
        else:
            self._learn_from_experiment(Location.of(checkpoint_dir))

    def _learn_from_experiment(self, directory: Location) -> None:
        from localray.tune.storage.reading import read_experiment, snapshot_names

        if not snapshot_names(directory):
            raise RuntimeError(
                f"{directory} holds neither an experiment nor a searcher written by save_to_dir()."
            )
        stored = read_experiment(directory)
        if state := codec.decode(stored.state["search"]):
            snapshot = state["searcher"]
            while isinstance(snapshot, dict):  # The searcher was in a wrapper.
                snapshot = snapshot["inner"]
            self._load_snapshot(snapshot)
            return
        metric = self.metric or stored.metric or DEFAULT_METRIC
        if metric == DEFAULT_METRIC and not any(metric in t.last_result for t in stored.trials):
            raise ValueError(f"To learn from {directory}, {type(self).__name__} needs a `metric`.")
        self.add_evaluated_trials(stored.trials, metric)

    # How an experiment brings a searcher back: it loads the last snapshot, if the searcher takes
    # any, and then has it adopt each trial made since. Tune's own searchers take none: the memos
    # stored with the trials are enough.

    def _snapshot(self) -> Any:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "searcher")
            try:
                self.save(str(path))
            except (NotImplementedError, TypeError, pickle.PicklingError) as error:
                # The run does not need it, and a restore can still replay every trial.
                warnings.warn(f"{type(self).__name__} cannot be saved: {error!r}", stacklevel=1)
                return None
            return base64.b64encode(path.read_bytes()).decode() if path.exists() else None

    def _load_snapshot(self, snapshot: Any) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "searcher")
            path.write_bytes(base64.b64decode(snapshot))
            self.restore(str(path))

    def _memo(self, trial_id: str) -> Any:
        """JSON to store with a trial that was just suggested."""
        return None

    def _adopt(self, trial_id: str, config: Config, memo: Any) -> bool:
        """Act as if it had just suggested `config`. False if it must not hear of that trial."""
        again = self.suggest(trial_id)
        if not isinstance(again, dict):
            return False
        stored = flatten(config)
        if all(repr(stored.get(name)) == repr(value) for name, value in flatten(again).items()):
            return True
        # It would credit the trial's result to a config that never ran.
        self.on_trial_complete(trial_id, None, error=True)
        return False
