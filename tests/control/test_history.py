"""The task history holds each label and environment once, and is bounded in bytes."""

from localray.control.history import BYTES_KEPT, History
from localray.protocol.history import pack, unpack
from localray.protocol.specs import Needs, TaskLabel, TaskRecord
from localray.protocol.values import Failure

ENV = '{"env_vars": {"BIG": "%s"}}' % ("x" * 10_000)


def attempts(count, env=ENV, failure=None):
    labels = [TaskLabel("f", "f", Needs((), env)), TaskLabel("A.g", "A.g", actor=b"actor")]
    return [
        TaskRecord(b"%d" % n, labels[n % 2], "FINISHED", 0, b"", 1.0, failure=failure)
        for n in range(count)
    ]


def size(batches):
    return sum(len(batch.records) + sum(map(len, batch.envs.values())) for batch in batches)


def test_an_environment_is_kept_and_sent_once_for_all_batches():
    history = History()
    for _ in range(100):
        history.add(b"job", pack(attempts(10)))

    assert size(history.since(0)) < len(ENV) + 1000 * 100
    assert list(unpack(history.since(0))) == [attempts(10)] * 100
    assert list(unpack(history.since(99))) == [attempts(10)]


def test_large_failures_and_environments_push_out_the_oldest():
    history, failure = History(), Failure("RayTaskError", "x" * 4000)
    for number in range(100):
        history.add(b"job", pack(attempts(100, str(number) * 100_000, failure)))

    assert BYTES_KEPT / 2 < size(history.since(0)) <= BYTES_KEPT
    assert list(unpack(history.since(0)))[-1] == attempts(100, "99" * 100_000, failure)


def test_a_job_takes_its_history_with_it():
    history = History()
    history.add(b"first", pack(attempts(3)))
    history.add(b"second", pack(attempts(2)))

    history.forget(b"first")
    assert list(unpack(history.since(0))) == [attempts(2)]
    history.forget(b"second")
    assert vars(history) == vars(History()) | {"added": 2}
