"""What control's tables of objects and blobs keep, and what their events cost."""

import errno
import os
import sys
from unittest.mock import Mock

import pytest

from localray.control import shared_values
from localray.control.blobs import Blobs
from localray.control.references import ReferenceTable
from localray.control.shared_values import SharedValues
from localray.protocol.messages import Origin, Rebuild
from localray.protocol.values import Failure, Packed
from localray.transport.scratch_file import ScratchFile

BUDGET = 10_000


def ids(count, prefix=b""):
    return [prefix + b"%024d" % number for number in range(count)]


def read(references, id):
    references.watch(id, (values := []).append)
    return values[0]


@pytest.fixture
def head(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_values, "BUDGET", BUDGET)
    file, notices = ScratchFile(os.fsencode(tmp_path / "spill")), []
    values = SharedValues(file, notices.append)
    yield Mock(file=file, notices=notices, values=values, references=ReferenceTable(values))
    file.close()


def test_values_of_each_kind_come_back_from_the_file(head):
    values = {}
    for number, id in enumerate(ids(60)):
        data = os.urandom(600 + 97 * number)
        kinds = data, Packed((data, b"buffer")), Failure("RayTaskError", data.hex(), b"cause")
        values[id] = kinds[number % 3]
        head.references.publish("client", id, values[id])
        if number % 4 == 3:  # Slots are reused among those that stay.
            head.references.release("client", ids(60)[number - 2])
            del values[ids(60)[number - 2]]

    assert head.values.in_memory <= BUDGET
    assert {id: read(head.references, id) for id in values} == values
    head.references.forget("client")
    assert (head.values.in_memory, head.file._file) == (0, None)


def test_the_file_does_not_grow_while_values_come_and_go(head):
    head.references.publish("client", b"stays", bytes(2 * BUDGET))
    for id in ids(100):
        head.references.publish("client", id, bytes(2 * BUDGET))
        head.references.release("client", id)
    assert os.fstat(head.file._file.fileno()).st_size < 8 * BUDGET


def test_a_full_disk_loses_no_value_and_is_reported_once(head, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(os, "pwrite", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        for id in ids(10):
            head.references.publish("client", id, id * 200)
    (notice,) = head.notices
    assert f"{head.file.directory}: No space left" in notice

    in_memory = head.values.in_memory
    head.references.publish("client", b"later", bytes(5000))
    assert head.values.in_memory == in_memory
    assert [read(head.references, id) for id in ids(10)] == [id * 200 for id in ids(10)]


def test_a_value_that_cannot_be_read_back_says_why(head):
    head.references.publish("client", b"id", bytes(2 * BUDGET))
    head.file._file.truncate(10)
    failure = read(head.references, b"id")
    assert failure.kind == "ObjectLostError"
    assert head.file.directory in failure.message


def test_the_watchers_of_a_dead_client_go_with_it():
    references, heard = ReferenceTable(), []
    references.publish("submitter", b"id", None)
    for client in ("dead", "living"):
        references.watch(b"id", lambda _, client=client: heard.append(client), client)
    references.forget("dead")
    references.resolve(b"id", b"value")
    assert heard == ["living"]
    assert not references._watched


class Store:
    def __init__(self):
        self.references = ReferenceTable()
        self.blobs = Blobs(self.references)

    def add(self, client, node, ids):
        for id in ids:
            self.blobs.add(client, id, 100, node)
            self.blobs.set_origin(client, Origin(id, id, "", True))


def test_a_wait_for_a_rebuild_ends_if_the_blob_is_freed():
    store, client, node, answers = Store(), Mock(), Mock(), []
    store.add(client, node, [b"blob"])
    store.blobs.on_node_lost(node)
    store.blobs.recover(b"blob", answers.append)
    store.references.release(client, b"blob")
    assert [answer.replacement.kind for answer in answers] == ["ObjectLostError"]


def test_a_rebuilder_hears_of_each_loss_once():
    store, client, node = Store(), Mock(), Mock()
    store.add(client, node, [b"a", b"b", b"freed"])
    store.add(client, Mock(), [b"safe"])
    store.blobs.on_node_lost(node)
    store.references.release(client, b"freed")
    for id in (b"a", b"b"):
        store.blobs.recover(id, Mock())
    orders = [call.args[0] for call in client.send.call_args_list[-2:]]
    assert orders == [Rebuild(b"a", [b"a", b"b"]), Rebuild(b"b", [])]


def lines_run(event):
    count = 0

    def trace(frame, kind, argument):
        nonlocal count
        count += "control" in frame.f_code.co_filename.split(os.sep)[-2:]
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        event()
    finally:
        sys.settrace(previous)
    return count


def test_no_death_costs_more_for_what_others_hold():
    def costs(others):
        store, (busy, client), (full, node) = Store(), (Mock(), Mock()), (Mock(), Mock())
        store.add(busy, full, ids(others, b"other"))
        store.add(client, node, ids(5))
        for call in ids(others + 1):
            store.references.escrow(client, call + b"worker", [])
        events = [
            lambda: store.references.settle_items(client, ids(1)[0], b"worker"),
            lambda: store.blobs.on_node_lost(node),
            lambda: store.blobs.forget(client),
        ]
        return list(map(lines_run, events))

    assert costs(10) == costs(100)
