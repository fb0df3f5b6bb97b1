"""Which logs there are, and the end of the chosen one."""

from contextlib import suppress
from typing import Any

from localray.dashboard.view import Question, plain, short
from localray.util.state import live
from localray.util.state.logs import Log

_LINES = 1000
_MOST_CHOICES = 2000


def view(question: Question) -> dict[str, Any]:
    classes = {
        (actor["node_id"], f"worker-{actor['pid']}"): f" ({actor['class_name']})"
        for actor in question.snapshot().actors
    }
    choices: dict[str, str] = {}
    for log in live.logs(question.ask):
        node, name = log["node_id"], log["name"]
        if log["size"] and len(choices) < _MOST_CHOICES:
            actor = classes.get((node, name.partition(".")[0]), "")
            choices[f"{node}/{name}"] = f"{name}{actor} on {short(node)}"

    chosen = question.parameters.get("log", "")
    if chosen not in choices:
        chosen = next(iter(choices), "")
    text = ""
    if chosen:
        node, _, name = chosen.partition("/")
        with suppress(FileNotFoundError, ConnectionError):  # It has gone since it was listed.
            pieces = Log(node, name).pieces(question.ask, _LINES, False, 0)
            text = b"".join(pieces).decode(errors="backslashreplace")
    lines = filter(question.matches, plain(text).splitlines(keepends=True))
    return {"choices": choices, "chosen": chosen, "text": "".join(lines)}
