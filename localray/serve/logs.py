"""The logger `ray.serve`, which Serve and its users' deployments write to."""

from __future__ import annotations

import json
import logging
import os
import sys
import time

from localray.core.text import harmless
from localray.serve.config import EncodingType, LoggingConfig
from localray.serve.context import current_replica, current_request

logger = logging.getLogger("ray.serve")


class _Formatter(logging.Formatter):
    def __init__(self, config: LoggingConfig) -> None:
        super().__init__()
        self._config = config

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "levelname": record.levelname,
            "asctime": self.formatTime(record),
        }
        if replica := current_replica():
            fields.update(
                application=replica.app_name,
                deployment=replica.deployment,
                replica=replica.replica_tag,
            )
        if request := current_request.get():
            fields["request_id"] = request.request_id
        for name in self._config.additional_log_standard_attrs:
            fields[name] = getattr(record, name)
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._config.encoding is EncodingType.JSON:
            extras = {k: v for k, v in vars(record).items() if k not in _STANDARD}
            fields.update(extras, route=request.route if request else "")
            fields.update({"exc_text": trace} if trace else {}, message=record.getMessage())
            return json.dumps(fields, default=repr)
        # Any of this may quote a client. Further lines are indented, so none passes for a record.
        text = f"{harmless(' '.join(map(str, fields.values())))} -- {record.getMessage()}\n{trace}"
        return "\n  ".join(map(harmless, text.rstrip().split("\n")))


class _Stderr(logging.Handler):
    """Follows `sys.stderr`, which notebooks and test runners replace."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)


_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def configure(config: LoggingConfig | None = None, file_name: str = "") -> None:
    """Replace the handlers that an earlier call has added. The user's own stay."""
    config = config or LoggingConfig()
    handlers: list[logging.Handler] = [_Stderr()]
    if config.logs_dir and file_name:
        os.makedirs(config.logs_dir, exist_ok=True)
        path = os.path.join(config.logs_dir, file_name.replace(os.sep, "_"))
        handlers.append(logging.FileHandler(path, encoding="utf-8"))
    for old in [each for each in logger.handlers if isinstance(each.formatter, _Formatter)]:
        logger.removeHandler(old)
        old.close()
    for handler in handlers:
        handler.setFormatter(_Formatter(config))
        logger.addHandler(handler)
    logger.setLevel(config.log_level)
    logger.propagate = False


def log_access(what: str, started: float) -> None:
    logger.info(f"{harmless(what)} {(time.monotonic() - started) * 1000:.1f}ms")
