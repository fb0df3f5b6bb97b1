"""Structured logging for a whole job: each record says which process and call it came from."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from localray.client import current
from localray.client.console import StderrHandler
from localray.core.text import suggestion

_ENCODINGS = ["TEXT", "JSON"]
_STANDARD = {*vars(logging.makeLogRecord({})), "asctime", "message", "taskName"}


@dataclasses.dataclass
class LoggingConfig:
    """For `init(logging_config=...)`. It sets up the root logger of the driver and its workers."""

    encoding: str = "TEXT"
    log_level: str | int = "INFO"
    additional_log_standard_attrs: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if self.encoding not in _ENCODINGS:
            raise ValueError(
                f"Invalid encoding type: {self.encoding}. Valid encoding types are: {_ENCODINGS}"
            )
        level = self.log_level
        if not isinstance(logging.getLevelName(level) if isinstance(level, str) else level, int):
            raise ValueError(f"log_level must be a level such as 'INFO', but got {level!r}.")
        names = self.additional_log_standard_attrs
        if not isinstance(names, list | tuple | set):
            raise TypeError(f"additional_log_standard_attrs must be a list, but got {names!r}.")
        for name in names:
            if name not in _STANDARD:
                hint = suggestion(str(name), _STANDARD)
                raise ValueError(f"Unknown python logging standard attribute: {name}. {hint}")

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> LoggingConfig:
        return cls(**d)


def encode(config: object) -> str:
    """As a job's description carries it."""
    if isinstance(config, Mapping):
        config = LoggingConfig.from_dict(config)
    if not isinstance(config, LoggingConfig):
        raise TypeError(f"logging_config must be a LoggingConfig, but got {config!r}.")
    return json.dumps(config.to_dict(), default=list)


def apply(encoded: str) -> None:
    """Set up this process. It replaces an earlier job's set-up, and keeps the user's handlers."""
    config = LoggingConfig.from_dict(json.loads(encoded))
    handler = StderrHandler(config.log_level)
    handler.setFormatter(_Formatter(config))
    for logger in (logging.root, logging.getLogger("localray")):
        logger.setLevel(config.log_level)
        logger.handlers = [old for old in logger.handlers if not isinstance(old, StderrHandler)]
        logger.addHandler(handler)
        logger.propagate = False


class _Formatter(logging.Formatter):
    def __init__(self, config: LoggingConfig) -> None:
        super().__init__("%(asctime)s\t%(levelname)s %(filename)s:%(lineno)s -- %(message)s")
        self._config = config

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)  # It also fills in message, asctime and exc_text.
        given = vars(record)
        fields = {name: given.get(name) for name in self._config.additional_log_standard_attrs}
        fields |= {name: value for name, value in given.items() if name not in _STANDARD}
        fields |= dict(_origin(), timestamp_ns=int(record.created * 1e9))
        if self._config.encoding == "TEXT":
            return " ".join([text, *(f"{name}={value}" for name, value in fields.items())])
        basics = ["asctime", "levelname", "message", "filename", "lineno", "process"]
        if record.exc_text:
            basics.append("exc_text")
        return json.dumps({name: given[name] for name in basics} | fields, default=str)


def _origin() -> Iterator[tuple[str, str]]:
    if client := current.client:
        context = client.context
        yield "job_id", context.job_id.hex()
        yield "worker_id", context.id.hex()
        yield "node_id", context.node.id.hex()
        if context.actor:
            yield "actor_id", context.actor.id.hex()
        if call := context.current_call():
            yield "task_id", call.id.hex()
            yield "task_name", context.name_of(call)
            yield "task_func_name", ".".join(context.function_of(call))
