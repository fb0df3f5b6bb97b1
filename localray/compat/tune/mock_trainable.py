"""`ray.tune.utils.mock_trainable`: a trainable that does nothing, or fails on request."""

from typing import Any

from localray.tune.trainable.base import Trainable
from localray.tune.trainable.registry import register_trainable

MOCK_TRAINABLE_NAME = "mock_trainable"
MOCK_ERROR_KEY = "mock_error"


class MockTrainable(Trainable):
    def step(self) -> dict[str, Any]:
        if self.config.get(MOCK_ERROR_KEY):
            raise RuntimeError(f"The config has {MOCK_ERROR_KEY!r} set.")
        return {"score": self.iteration}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Its only state is the iteration, which every checkpoint has."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        pass


def register_mock_trainable() -> None:
    register_trainable(MOCK_TRAINABLE_NAME, MockTrainable)
