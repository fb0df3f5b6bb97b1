"""`localray memory`."""

from collections.abc import Iterator

import click

from localray.cli import asking
from localray.core.text import byte_size
from localray.util.state import live, report
from localray.util.state import memory as stored
from localray.util.state.query import Row


@click.command()
@click.option(
    "--num-entries",
    "--n",
    "limit",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    help="How many of the largest objects to show.",
)
@click.option("--stats-only", is_flag=True, help="Only how full each store is.")
@asking.format_option
@asking.address_option
@asking.timeout_option
def memory(limit: int, stats_only: bool, format: str, address: str, timeout: float) -> None:
    """Show how full each object store is, and who keeps each large object alive."""
    with asking.connect(address, timeout) as ask:
        stores = [
            {"node_id": node["node_id"], "node_ip": node["node_ip"], **node["usage"]["store"]}
            for node in live.nodes(ask)
            if node["usage"]
        ]
        objects = [] if stats_only else stored.objects(ask)
    data = {"stores": stores} | ({} if stats_only else {"objects": objects[:limit]})
    asking.show(format, data, lambda: "\n".join(_describe(stores, objects[:limit])))
    if rest := objects[limit:]:
        size = byte_size(sum(row["object_size"] for row in rest))
        click.echo(f"The other {len(rest)} take {size}. To see them, use --num-entries.", err=True)


def _describe(stores: list[Row], objects: list[Row]) -> Iterator[str]:
    yield "Object stores"
    for store in stores:
        name = f"{store['node_id'][:12]} at {store['node_ip']}"
        yield f"  {name}: {report.describe_store(store)}"
    for row in objects:
        name = f"ObjectRef({row['object_id']})" if row["object_id"] else "no ref"
        nodes = ", ".join(id[:12] for id in row["node_ids"])
        yield f"\n{byte_size(row['object_size'])} on {nodes}: {name}"
        if row["call_site"]:
            yield f"  made at {row['call_site']}"
        yield from (f"  {holder['text']}" for holder in row["holders"])
