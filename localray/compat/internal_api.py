"""`ray._private.internal_api`."""

from localray.core import text
from localray.util.state import live, memory, source

_UNITS = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}
_MIB = 2**20
_TIMEOUT = 30


def memory_summary(
    address: str | None = None,
    group_by: str = "NODE_ADDRESS",
    sort_by: str = "OBJECT_SIZE",
    units: str = "B",
    line_wrap: bool = True,
    stats_only: bool = False,
    num_entries: int | None = None,
) -> str:
    """The stored objects, largest first, and how full the stores are.

    `group_by`, `sort_by` and `line_wrap` have no effect.
    """
    if units not in _UNITS:
        raise ValueError(f"units must be one of {', '.join(_UNITS)}, but got {units!r}.")
    with source.connect(address, _TIMEOUT) as ask:
        stores = [node["usage"]["store"] for node in live.nodes(ask) if node["usage"]]
        objects = memory.objects(ask)
    rows = [
        (
            row["object_id"] or "none",
            f"{row['object_size'] / _UNITS[units]:.12g} {units}",
            row["call_site"] or "not recorded",
            "; ".join(holder["text"] for holder in row["holders"]),
        )
        for row in objects[:num_entries]
    ]
    lines = [] if stats_only else text.table([("Object Ref", "Size", "Call Site", "Held"), *rows])
    used, room, spilled = (sum(s[key] for s in stores) for key in ("used", "capacity", "spilled"))
    # Programs search for these phrases.
    lines += [
        "--- Aggregate object store stats across all nodes ---",
        f"Plasma memory usage {used // _MIB} MiB, {len(objects)} objects, "
        f"{used / (room or 1):.2%} full",
        *([f"Spilled {spilled // _MIB} MiB"] if spilled else []),
    ]
    return "\n".join(lines) + "\n"
