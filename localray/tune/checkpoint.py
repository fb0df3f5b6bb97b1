"""Stored pickles name this module, so it must stay although its content has moved."""

from localray.training.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
