"""Where Ray defines the trainer."""

from localray.train.data_parallel_trainer import DataParallelTrainer

__all__ = ["DataParallelTrainer"]
