"""Results and configs as text, whatever objects they hold."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from localray.core.optional import require
from localray.core.text import printable


def _simplified(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy, torch and their like.
        return value.tolist()
    return str(value)


_encode = json.JSONEncoder(default=_simplified).encode


def to_json(value: Any) -> str:
    """Python's dialect, with NaN and Infinity, which is what readers of Ray's files expect."""
    try:
        return _encode(value)
    except TypeError:  # A key that JSON cannot have.
        return _encode(_with_text_keys(value))


def pretty_print(result: Mapping[str, Any], exclude: Collection[str] | None = None) -> str:
    """A result as YAML, without its config, its empty values and the keys in `exclude`."""
    hidden = {"config", "hist_stats", *(exclude or ())}
    shown = {key: item for key, item in result.items() if item is not None and key not in hidden}
    yaml = require("yaml", "pretty_print()", "pyyaml")
    return str(yaml.safe_dump(json.loads(to_json(shown)), default_flow_style=False))


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_text_keys(item) for item in value]
    return value


def to_cell(value: Any) -> str:
    """A CSV cell. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    kind = type(value)
    if kind is float or kind is int or kind is bool:
        return repr(value)
    if value is None:
        return ""
    text = printable(str(value))
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        try:
            float(text)
        except ValueError:
            text = "'" + text
    if '"' in text or "," in text or "\n" in text or "\r" in text or ";" in text or "\t" in text:
        return '"' + text.replace('"', '""') + '"'
    return text
