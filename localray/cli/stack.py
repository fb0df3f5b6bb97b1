"""`localray stack`."""

from collections import Counter
from collections.abc import Iterator

import click

from localray.cli import asking
from localray.util.state import live, tables
from localray.util.state.query import Row


@click.command()
@click.option("--pid", "-pid", type=int, help="Only this process.")
@asking.node_id_option
@asking.node_ip_option
@asking.format_option
@asking.address_option
@asking.timeout_option
def stack(
    pid: int | None,
    node_id: str | None,
    node_ip: str | None,
    format: str,
    address: str,
    timeout: float,
) -> None:
    """Print the Python stack of every driver and worker."""
    with asking.connect(address, timeout) as ask:
        chosen = [process for process in live.processes(ask) if pid in (None, process["pid"])]
        if node_id or node_ip:
            nodes = asking.choose_nodes(list(tables.nodes(ask)), node_id, node_ip)
            chosen = [p for p in chosen if any(p["node_id"] == n["node_id"] for n in nodes)]
        if pid is not None and not chosen:
            raise click.ClickException(f"No driver or worker has the pid {pid}.")
        rows = live.stacks(ask, chosen)
    blocks = ("\n".join(_describe(row)) for row in rows)
    asking.show(format, rows, lambda: "\n\n".join(blocks) or "No driver or worker is running.")


def _describe(row: Row) -> Iterator[str]:
    state = {
        "idle": "idle",
        "busy": f"running {', '.join(row['running'])}" if row["running"] else "busy",
        "forced": "too busy to answer, probably in a call that holds the GIL",
        "silent": "no answer. It may be stopped, cut off, or a driver that holds the GIL",
    }[row["state"]]
    yield f"{live.describe_process(row).removeprefix('the ')}: {state}"
    threads = Counter((thread["name"], _frames(thread)) for thread in row["threads"])
    for (name, frames), count in threads.items():
        yield f"  {name}{f' ({count} times)' if count > 1 else ''}\n{frames}"


def _frames(thread: Row) -> str:
    lines = []
    for frame in thread["frames"]:
        lines.append(f'    File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}')
        lines += [f"      {frame['source']}"] if frame["source"] else []
    return "\n".join(lines)
