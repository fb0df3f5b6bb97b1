"""`localray summary`."""

import click

from localray.cli import asking
from localray.cli.errors import brief_errors
from localray.core.text import byte_size
from localray.util import state
from localray.util.state.query import Row

_RESOURCES = {
    "actors": state.summarize_actors,
    "objects": state.summarize_objects,
    "tasks": state.summarize_tasks,
}


@click.command()
@click.argument("resource", type=click.Choice(list(_RESOURCES)))
@asking.format_option
@asking.address_option
@asking.timeout_option
def summary(resource: str, format: str, address: str, timeout: float) -> None:
    """Count tasks by function, actors by class, or objects by call site."""
    with brief_errors():
        found = _RESOURCES[resource](address, timeout)
    groups = found["cluster"]["summary"]
    rows = _by_site(groups) if resource == "objects" else _by_state(groups)
    asking.show(format, found, lambda: asking.table(rows) if rows else f"No {resource}.")


def _by_state(groups: dict[str, Row]) -> list[Row]:
    states = sorted({name for group in groups.values() for name in group["state_counts"]})
    return [
        {key: value for key, value in group.items() if key != "state_counts"}
        | {name: group["state_counts"].get(name) for name in states}
        for _, group in sorted(groups.items())
    ]


def _by_site(groups: dict[str, Row]) -> list[Row]:
    return [
        {
            "call_site": site,
            "objects": group["total_objects"],
            "size": byte_size(group["total_size_mb"] * 2**20),
            "holders": group["total_num_workers"],
            "nodes": group["total_num_nodes"],
        }
        for site, group in sorted(groups.items(), key=lambda item: -item[1]["total_size_mb"])
    ]
