"""Where programs of Train's first version find its error."""

from localray.train.errors import TrainingFailedError

__all__ = ["TrainingFailedError"]
