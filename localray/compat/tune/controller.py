"""`ray.tune.execution.tune_controller`."""

import json

from localray.tune.execution.tune_controller import TuneController as _Controller
from localray.tune.storage.records import Encoder


class TuneController(_Controller):
    def _get_trial_checkpoints(self) -> dict[str, str]:
        """Each trial's stored record, by its id."""
        encoder = Encoder(self._placeholders)
        return {trial.trial_id: json.dumps(encoder.trial(trial)) for trial in self.get_trials()}
