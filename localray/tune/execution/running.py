"""One run of an experiment, from locking its directory to the last snapshot."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import localray
from localray.exceptions import RayError
from localray.filesystems.files import is_disk_full
from localray.filesystems.location import Location
from localray.training import variables
from localray.training.checks import check_type
from localray.training.errors import TuneError
from localray.training.lock import locked
from localray.training.notice import Notice
from localray.training.storage_context import StorageContext
from localray.tune.analysis.experiment_analysis import ExperimentAnalysis
from localray.tune.callback import Callback
from localray.tune.config import ResumeConfig, RunConfig, TuneConfig
from localray.tune.execution.tune_controller import TuneController
from localray.tune.experiment import Experiment
from localray.tune.logger.callbacks import default_loggers
from localray.tune.placeholders import Placeholders
from localray.tune.progress import ProgressCallback
from localray.tune.schedulers.named import as_scheduler
from localray.tune.search.named import as_algorithm
from localray.tune.search.space import check_depth
from localray.tune.stopper import as_stopper
from localray.tune.storage import settings
from localray.tune.storage.reach import check_reach
from localray.tune.storage.reading import check_usable, snapshot_names
from localray.tune.storage.staging import staged
from localray.tune.trainable.registry import check_takes_config, saves_checkpoints
from localray.util.pools.runtime_watch import no_new_runtime

_logger = logging.getLogger("localray.tune")


@dataclass
class Run:
    trainable: Any
    param_space: dict[str, Any]
    tune_config: TuneConfig
    run_config: RunConfig
    resume_config: ResumeConfig | None = None
    first_checkpoint: str | None = None
    export_formats: Sequence[str] = ()
    interrupted: bool = False

    def execute(self) -> ExperimentAnalysis:
        check_depth(self.param_space)
        experiment, options = self._prepare()
        storage = experiment.claim_storage()
        check_usable(storage.location)
        if not localray.is_initialized():
            localray.init()
        with no_new_runtime(), _explaining_failures(storage), Notice() as notice:
            check_reach(storage.location, experiment.restore)
            controller = self._run_trials(storage, experiment, options, notice)
            if self.interrupted:
                _logger.warning("The experiment was interrupted. %s", storage.how_to_restore())
        if controller.first_error and isinstance(self.run_config.failure_config.fail_fast, str):
            raise controller.first_error
        return ExperimentAnalysis(
            storage.experiment_path,
            storage_filesystem=storage.storage_filesystem,
            trials=controller.get_trials(),
            default_metric=options["metric"],
            default_mode=options["mode"],
        )

    def _run_trials(
        self,
        storage: StorageContext,
        experiment: Experiment,
        options: dict[str, Any],
        notice: Notice,
    ) -> TuneController:
        directory = storage.make_staging_directory()
        with (
            locked(directory, str(storage.location)),
            staged(storage, experiment.sync_config) as mirror,
        ):
            if not self.resume_config and snapshot_names(storage.location):
                _logger.warning(
                    "%s already holds an experiment. Its files stay, but from now on a restore "
                    "finds this new one.",
                    storage.location,
                )
            progress = ProgressCallback(
                self.run_config.progress_reporter,
                verbose=self.run_config.verbose,
                metric=options["metric"],
                mode=options["mode"],
                total=options["search_alg"].total_samples,
                name=storage.experiment_dir_name,
                path=str(storage.location),
            )
            own = self.run_config.callbacks or []
            controller = TuneController(
                storage=storage,
                experiment=experiment,
                callbacks=[*own, *default_loggers(own), progress],
                mirror=mirror,
                **options,
            )
            with contextlib.closing(controller), self._halting_on_interrupt(controller):
                if mirror:
                    mirror.start()
                while not controller.is_finished():
                    if notice.is_given:
                        notice.pass_on_if_overdue()
                        controller.wind_down(notice.is_overdue)
                    controller.step()
                self.interrupted |= notice.is_given
                controller.finish()
        return controller

    def _prepare(self) -> tuple[Experiment, dict[str, Any]]:
        """Refuses what cannot work, before anything is started or written."""
        tune, run = self.tune_config, self.run_config
        check_takes_config(self.trainable)
        check_type("param_space", self.param_space, Mapping)
        for callback in run.callbacks or ():
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks must be Callback instances, but got {callback!r}.")
        checkpoints = run.checkpoint_config
        if checkpoints.checkpoint_at_end is None:
            at_end = saves_checkpoints(self.trainable)
            checkpoints = dataclasses.replace(checkpoints, checkpoint_at_end=at_end)
        experiment = Experiment(
            run.name,
            self.trainable,
            stop=run.stop,
            time_budget_s=tune.time_budget_s,
            config=self.param_space,
            num_samples=tune.num_samples,
            storage_path=run.storage_path,
            storage_filesystem=run.storage_filesystem,
            checkpoint_config=checkpoints,
            trial_name_creator=tune.trial_name_creator,
            trial_dirname_creator=tune.trial_dirname_creator,
            log_to_file=run.log_to_file,
            max_failures=run.failure_config.max_failures,
            restore=self.first_checkpoint,
            sync_config=run.sync_config,
            export_formats=self.export_formats,
        )
        placeholders = Placeholders()
        space = placeholders.collect(self.param_space)
        # Encode the searcher and the scheduler now, because `prepare` changes them.
        saved = settings.encode(experiment.run_identifier, space, tune, run, experiment.restore)
        search, scheduler = as_algorithm(tune.search_alg), as_scheduler(tune.scheduler)
        search.set_search_properties(
            tune.metric, tune.mode, self.param_space, **experiment.public_spec
        )
        search.prepare(self.param_space, tune.num_samples, tune.metric, tune.mode)
        scheduler.prepare(tune.metric, tune.mode)
        as_stopper(run.stop)
        if scheduler.needs_population and search.total_samples is None:
            raise ValueError(f"{type(scheduler).__name__} needs a finite num_samples.")
        return experiment, {
            "search_alg": search,
            "scheduler": scheduler,
            "metric": tune.metric,
            "mode": tune.mode,
            "max_concurrent_trials": tune.max_concurrent_trials,
            "fail_fast": bool(run.failure_config.fail_fast),
            "reuse_actors": tune.reuse_actors,
            "placeholder_resolvers": placeholders,
            "resume_config": self.resume_config,
            "settings": saved,
        }

    @contextlib.contextmanager
    def _halting_on_interrupt(self, controller: TuneController) -> Iterator[None]:
        def on_interrupt(*_: object) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True
            controller.halt()
            _logger.warning("Saving the experiment. Press Ctrl-C again to leave at once.")

        previous = signal.getsignal(signal.SIGINT)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if previous is None or not is_main_thread or variables.is_on("TUNE_DISABLE_SIGINT_HANDLER"):
            yield
            return
        signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def _explaining_failures(storage: StorageContext) -> Iterator[None]:
    """Say how to go on after a failure that is no fault of the experiment's."""
    try:
        yield
    except (OSError, RayError) as error:
        if is_disk_full(error):
            cause = str(error).strip().splitlines()[-1]  # It names the file, on whichever disk.
            directory = storage.experiment_driver_staging_path
            is_saved = snapshot_names(Location(directory))
            raise TuneError(
                f"The disk is full, so the experiment in {directory} has stopped ({cause}). Free "
                f"some space. {storage.how_to_restore() if is_saved else 'Then start it again.'}"
            ) from error
        if isinstance(error, RayError):
            _logger.warning("The experiment has stopped. %s", storage.how_to_restore())
        raise
