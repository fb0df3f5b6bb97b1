"""The state API's logs and its look-ups by id, and the output that control holds for them."""

import asyncio
import sys

import numpy as np
import pytest

import localray as ray
from localray.control import output
from localray.node.output import Lines
from localray.protocol.messages import Output, ReadLog
from localray.protocol.wire import CALL_SOURCE, SOURCE_MARK
from localray.util import state
from tests.support import wait_until


def text_of(**choice):
    return "".join(state.get_log(**choice))


def await_log(expected, **choice):
    wait_until(lambda: text_of(**choice) == expected, f"the log of {choice} is {expected!r}")


def test_each_call_has_its_own_lines(runtime):
    @ray.remote(num_cpus=2)
    def talk(number):
        if number != 3:
            print(f"{number} begins\n{number} ends")
            print(f"\033[31m{number} é", file=sys.stderr)

    @ray.remote
    class Chorus:
        def __init__(self):
            self.turn = asyncio.Event()

        async def sing(self, part):
            print(part, "first")
            if part == "alto":
                await self.turn.wait()
            self.turn.set()
            print(part, "second")

    chorus = Chorus.remote()
    refs = [*map(talk.remote, range(50)), *map(chorus.sing.remote, ("alto", "bass"))]
    ray.get(refs)
    ids = [ref.task_id().hex() for ref in refs]

    for number in (49, 0, 17):
        await_log(f"{number} begins\n{number} ends\n", task_id=ids[number])
    assert text_of(task_id=ids[3]) == ""
    await_log("7 é\n", task_id=ids[7], suffix="err", filter_ansi_code=True)
    await_log("alto first\nalto second\n", task_id=ids[-2])
    whole = "alto first\nbass first\nbass second\nalto second\n"
    assert text_of(actor_id=chorus._actor_id.hex()) == whole


def test_a_log_is_listed_tailed_followed_and_read_whole(runtime):
    @ray.remote
    class Talker:
        def say(self, first, last):
            print("\n".join(f"é{number:097}" for number in range(first, last)))

    talker = Talker.remote()
    ray.get(talker.say.remote(0, 25_000))
    pid = state.get_actor(talker._actor_id.hex()).pid
    lines = [f"é{number:097}\n" for number in range(25_001)]
    await_log(lines[-2], pid=pid, tail=1)

    assert state.list_logs() == {"internal": ["runtime.log"], "worker_out": [f"worker-{pid}.out"]}
    assert list(state.list_logs(node_id=state.list_nodes()[0].node_id, glob_filter="w*")) == [
        "worker_out"
    ]
    assert text_of(filename=f"worker-{pid}.out") == "".join(lines[:-1])
    assert text_of(pid=pid, tail=15_000) == "".join(lines[10_000:-1])
    assert text_of(pid=pid, tail=10**6) == "".join(lines[:-1])
    assert text_of(pid=pid, tail=0) == text_of(pid=pid, suffix="err") == ""
    follower = state.get_log(pid=pid, tail=1, follow=True, encoding=None, _interval=0.01)
    assert next(follower) == lines[-2].encode()
    talker.say.remote(25_000, 25_001)
    assert next(follower) == lines[-1].encode()

    for wrong in ({}, {"pid": 1}, {"task_id": "x"}, {"actor_id": "x"}, {"pid": pid, "suffix": "x"}):
        with pytest.raises(ValueError, match=r"Give a|No \w+ |suffix must"):
            text_of(**wrong)
    with pytest.raises(FileNotFoundError, match="no log named"):
        text_of(filename="../token")
    with pytest.raises(ValueError, match="No node has"):
        state.list_logs(node_id="x")


def test_jobs_workers_objects_and_environments_are_found(runtime):
    context, env = ray.get_runtime_context(), {"env_vars": {"COLOUR": "red"}}
    actor = ray.remote(runtime_env=env)(type("Actor", (), {})).remote()
    ray.get(actor.__ray_ready__.remote())
    ref = ray.put(np.zeros(2**17))

    assert state.get_job(context.get_job_id()).status == "RUNNING"
    assert state.get_worker(context.get_worker_id()).worker_type == "DRIVER"
    (stored,) = wait_until(lambda: state.get_objects(ref.hex()), "control knows the object")
    assert stored.object_size >= 2**20
    assert (state.get_job("x"), state.get_worker("x"), state.get_objects("x")) == (None, None, [])
    (row,) = state.list_runtime_envs(detail=True)
    assert (row.runtime_env, row.ref_cnt, row.node_id) == (env, 1, context.get_node_id())


def test_marks_of_calls_split_no_message_and_a_new_name_ends_a_call():
    lines = Lines(b"", is_stderr=False)
    first, second = (SOURCE_MARK + CALL_SOURCE + id + b"\n" for id in (b"01", b"02"))

    (both,) = lines.feed(first + b"a\nb\n" + second + b"c\n")
    more, native = lines.feed(b"d\n" + SOURCE_MARK + b"other\ne\n")

    assert (both.lines, both.calls) == (["a", "b", "c"], [(b"\1", 2), (b"\2", 1)])
    assert (more.calls, native.calls) == ([(b"\2", 1)], [(b"", 1)])


def test_control_holds_only_the_latest_output():
    recent = output.RecentOutput()
    for pid in range(10):
        for number in range(80):
            recent.add(b"node", Output(b"", f"f pid={pid}", False, [f"{number:065535}"]))

    sizes = {log.name: log.size for log in recent.listing(b"")}
    assert list(sizes) == [f"worker-{pid}.out" for pid in range(2, 10)]
    assert max(sizes.values()) <= output.MOST_OF_A_STREAM
    piece = recent.read(ReadLog(b"node", "worker-9.out", 0))
    assert piece.start == int(piece.data[2**16 - 10 : 2**16]) * 2**16 == 80 * 2**16 - 63 * 2**16


@pytest.mark.init(log_to_driver=False)
def test_a_failed_calls_lines_outlast_those_around_them(runtime):
    @ray.remote
    class Chatter:
        def chat(self, text, lines=1):
            print(f"{text}\n" * lines, end="")
            assert text != "failing"

    chatter = Chatter.remote()
    chat = chatter.chat
    fine, failed = chat.remote("fine"), chat.remote("failing")
    ray.wait([fine, failed], num_returns=2)
    pid = state.get_task(failed).worker_pid
    ray.get([chat.remote("x" * 1023, 5 * 1024), chat.remote("last")])
    await_log("last\n", pid=pid, tail=1)

    assert text_of(task_id=fine.task_id().hex()) == ""
    assert text_of(task_id=failed.task_id().hex()) == "failing\n"
