"""`ray.train._internal.session`, from which libraries learn whether they run in a trial."""

from localray.training.session import current as get_session

__all__ = ["get_session"]
