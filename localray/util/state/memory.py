"""Who keeps each object in the stores alive, and by what means."""

from localray.protocol import messages as m
from localray.util.state import live
from localray.util.state.query import Row
from localray.util.state.source import Ask


def objects(ask: Ask) -> list[Row]:
    """Largest first. Each of a row's `holders` has a `kind`, an `id` and a `text`.

    An object that only arrays keep alive has no `object_id` any more.
    """
    processes = {process["worker_id"]: process for process in live.processes(ask)}
    uses: dict[tuple[str, str], list[m.Use]] = {}
    blobs = ask(m.Inspect("holders"))
    for use in ask(m.ListUses()) if blobs else ():  # A caller with a long queue works hard at this.
        uses.setdefault((use.client.hex(), use.held.hex()), []).append(use)

    rows = {}
    for blob in blobs:
        holders = [
            _describe(hold, processes.get(hold["holder"]), uses.get((hold["holder"], hold["held"])))
            for hold in blob["holds"]
        ]
        holders = list({holder["text"]: holder for holder in holders}.values())
        rows[blob["blob_id"]] = _row(blob, holders)
    addresses = {node.info.id: node.info.ip for node in ask(m.ListNodes())}
    for pin in ask(m.ListPins()):
        orphan: Row = {"object_id": None, "object_size": pin.size, "call_site": "", "node_ids": []}
        row = rows.setdefault(pin.blob.hex(), _row(orphan | {"blob_id": pin.blob.hex()}, []))
        if pin.node.hex() not in row["node_ids"]:
            row["node_ids"].append(pin.node.hex())
        reader = f"{pin.reader or 'a transfer'} at {addresses.get(pin.node)}"
        text = f"{reader} has it mapped, as it does for as long as an array views it"
        row["holders"].append({"kind": "mapping", "id": pin.client.hex(), "text": text})
    stored = [row for row in rows.values() if row["node_ids"]]  # The others are lost.
    return sorted(stored, key=lambda row: -row["object_size"])


def _row(blob: Row, holders: list[Row]) -> Row:
    return {
        "object_id": blob["object_id"],
        "blob_id": blob["blob_id"],
        "object_size": blob["object_size"],
        "node_ids": blob["node_ids"],
        "call_site": blob["call_site"] or None,
        "holders": holders,
    }


def _describe(hold: Row, process: Row | None, uses: list[m.Use] | None) -> Row:
    kind = hold["kind"]
    who = live.describe_process(process) if process else "a process"
    if kind == "job":
        text = f"the job {hold['holder']} keeps it to its end, since a ref was pickled by hand"
    elif kind == "constructor":
        text = f"the actor {hold['holder']} keeps it for its constructor"
    elif kind == "result":
        text = f"a result that is on its way to {who} contains it"
    elif uses:
        is_lineage = all(use.is_lineage for use in uses)
        names = ", ".join(sorted({use.call for use in uses if use.is_lineage == is_lineage}))
        kind = "lineage" if is_lineage else "argument"
        purpose = f"in case it must run {names} again" if is_lineage else f"for a call of {names}"
        text = f"{who} keeps it {purpose}"
    else:
        text = f"{who} has a ref"
    if hold["inside"]:
        text += f", through the object {hold['inside']}"
    return {"kind": kind, "id": hold["holder"], "text": text}
