"""`localray explain`."""

import re

import click

from localray.cli import asking
from localray.core.ids import ACTOR_ID_SIZE, OBJECT_ID_SIZE, TASK_ID_SIZE, creation_task_id
from localray.util.state import explaining


@click.command()
@click.argument("id", required=False)
@click.option(
    "--limit", type=click.IntRange(min=1), default=10, show_default=True, help="Without an ID."
)
@asking.format_option
@asking.address_option
@asking.timeout_option
def explain(id: str | None, limit: int, format: str, address: str, timeout: float) -> None:
    """Say why the ref, task or actor with this ID is not ready, or else why anything waits."""
    start = None if id is None else _call_id(id)
    with asking.connect(address, timeout) as ask:
        chains = [explaining.chain_from(ask, start)] if start else explaining.chains(ask, limit)
    data = [
        {
            "cause": chain.cause,
            "steps": [
                {"id": id.hex(), "kind": s.kind, "text": s.text} for id, s in chain.steps.items()
            ],
        }
        for chain in chains
    ]
    asking.show(format, data, lambda: "\n\n".join(map(str, chains)) or "No call is unfinished.")


def _call_id(text: str) -> bytes:
    digits = re.fullmatch(r"(?:\w+\()?((?:[0-9a-fA-F]{2})+)\)?", text)
    id = bytes.fromhex(digits[1]) if digits else b""
    if len(id) not in (ACTOR_ID_SIZE, TASK_ID_SIZE, OBJECT_ID_SIZE):
        message = f"Give the whole hex id of a ref, a task or an actor, not {text!r}."
        raise click.BadParameter(message, param_hint="ID")
    return creation_task_id(id) if len(id) == ACTOR_ID_SIZE else id[:TASK_ID_SIZE]
