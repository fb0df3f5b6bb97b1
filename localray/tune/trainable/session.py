"""Stored pickles name this module, so it must stay although its content has moved."""

from localray.training.session import TuneContext, get_checkpoint, get_context, report

__all__ = ["TuneContext", "get_checkpoint", "get_context", "report"]
