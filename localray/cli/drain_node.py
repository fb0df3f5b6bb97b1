"""`localray drain-node`."""

import math

import click

from localray.cli import asking
from localray.cli.errors import brief_errors
from localray.cluster.admin import Admin
from localray.core import text
from localray.protocol import messages as m
from localray.protocol.specs import NodeInfo
from localray.util.state import tables

_IDLE, _PREEMPTION = "DRAIN_NODE_REASON_IDLE_TERMINATION", "DRAIN_NODE_REASON_PREEMPTION"
_LONGEST_WAIT = 3600  # Seconds for one answer. The command then asks again.


@click.command("drain-node")
@asking.address_option
@click.option("--node-id", help="Its id's start will do. By default, the node on this host.")
@click.option(
    "--reason",
    type=click.Choice([_IDLE, _PREEMPTION]),
    default=_PREEMPTION,
    help="With the first, a node that has work is left alone. By default, the second.",
)
@click.option("--reason-message", default="", help="Tools and errors show it.")
@click.option(
    "--deadline-remaining-seconds",
    type=click.IntRange(min=0, max=10**9),
    help="The node ends then, even if it is not empty. By default there is no deadline.",
)
@click.option("--wait", is_flag=True, help="Return only when the node has ended.")
def drain_node(
    address: str,
    node_id: str | None,
    reason: str,
    reason_message: str,
    deadline_remaining_seconds: int | None,
    wait: bool,
) -> None:
    """Move a node's work and objects to other nodes, and then end it."""
    seconds = math.inf if deadline_remaining_seconds is None else deadline_remaining_seconds
    with brief_errors(), Admin(address) as admin:
        node = _choose(admin, node_id)
        request = m.DrainNodes([node.id], text.printable(reason_message), seconds, reason == _IDLE)
        if refusal := admin.ask(request):
            raise click.ClickException(
                f"{refusal} To drain it anyway, give --reason={_PREEMPTION}."
            )
        name = f"Node {node.id.hex()[:12]} at {node.address}"
        if seconds:
            click.echo(f"{name} is draining. `localray status` shows what it still has.")
        if wait or not seconds:
            click.echo(text.harmless(f"{name} has ended: {_await_end(admin, node)}."))


def _choose(admin: Admin, node_id: str | None) -> NodeInfo:
    living = {n.info.id.hex(): n.info for n in admin.ask(m.ListNodes()) if not n.info.death}
    if node_id:
        rows = asking.choose_nodes(list(tables.nodes(admin.ask)), node_id, None)
        found = [living[row["node_id"]] for row in rows if row["node_id"] in living]
    else:
        found = [node for node in living.values() if node.host == admin.access.host]
    if len(found) != 1:
        which = f"have an id that starts with {node_id!r}" if node_id else "run on this host"
        known = ", ".join(f"{id[:12]} at {node.address}" for id, node in living.items())
        raise click.ClickException(
            f"{len(found)} nodes {which}. Give one of these as --node-id: {known or 'none'}."
        )
    return found[0]


def _await_end(admin: Admin, node: NodeInfo) -> str:
    while True:
        try:
            return admin.ask(m.AwaitNode(node.id, dead=True), _LONGEST_WAIT).death
        except TimeoutError:
            continue
