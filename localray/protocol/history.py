"""The encoding of task history. A batch holds each label once, and names environments by digest."""

from collections.abc import Iterable, Iterator
from importlib.util import source_hash
from operator import attrgetter

from msgspec import msgpack
from msgspec.structs import replace

from localray.protocol.messages import TaskHistory
from localray.protocol.specs import TaskLabel, TaskRecord
from localray.protocol.values import Failure

MOST_ABANDONED = 10_000  # Of one caller's unfinished calls. More would displace the history.

_Batch = tuple[list[TaskLabel], list[int], list[TaskRecord]]  # And each record's label, by index.

_NO_LABEL = TaskLabel("", "")


def pack(records: list[TaskRecord]) -> TaskHistory:
    """This takes the labels out of the records, so they cannot be used afterwards."""
    each = list(map(attrgetter("label"), records))
    keys = list(map(id, each))
    labels = dict(zip(keys, each, strict=True))
    index_of = {key: index for index, key in enumerate(labels)}
    indices = list(map(index_of.__getitem__, keys))
    for record in records:
        record.label = _NO_LABEL
    envs = {label.needs.env for label in labels.values() if label.needs}
    digests = {env: source_hash(env.encode()).hex() for env in envs}
    short = [_with_env(label, digests) for label in labels.values()]
    by_digest = {digest: env for env, digest in digests.items()}
    return TaskHistory(msgpack.encode((short, indices, records)), len(records), by_digest)


def unpack(batches: Iterable[TaskHistory]) -> Iterator[list[TaskRecord]]:
    """The records of each batch. One may leave out an environment that an earlier one has."""
    envs: dict[str, str] = {}
    for batch in batches:
        envs |= batch.envs
        short, indices, records = msgpack.decode(batch.records, type=_Batch)
        labels = [_with_env(label, envs) for label in short]
        for record, index in zip(records, indices, strict=True):
            record.label = labels[index]
        yield records


def abandoned(record: TaskRecord, failure: Failure, moment: float) -> TaskRecord:
    """An unfinished attempt, once its caller has gone."""
    worker = record.worker if record.state == "RUNNING" else b""
    return replace(record, state="FAILED", worker=worker, ended=moment, failure=failure)


def _with_env(label: TaskLabel, translation: dict[str, str]) -> TaskLabel:
    if label.needs is None:
        return label
    return replace(label, needs=replace(label.needs, env=translation[label.needs.env]))
