"""Callbacks that write each trial's results to files in its directory."""

from localray.tune.logger.callbacks import (
    CSVLoggerCallback,
    JsonLoggerCallback,
    LoggerCallback,
    TBXLoggerCallback,
)
from localray.tune.logger.callbacks import default_loggers as default_loggers

__all__ = ["CSVLoggerCallback", "JsonLoggerCallback", "LoggerCallback", "TBXLoggerCallback"]
