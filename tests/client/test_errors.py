"""How an exception in a task reaches the caller."""

import asyncio
import errno
import os
import pickle
import subprocess
import sys
import threading
import urllib.error

import pytest

import localray as ray
from localray import exceptions
from localray.exceptions import RayError, RayTaskError, WorkerCrashedError
from tests.support import PATIENCE


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
def throw(make_error):
    raise make_error()


def error_of(ref, kind=RayTaskError):
    with pytest.raises(kind) as caught:
        ray.get(ref, timeout=PATIENCE)
    assert isinstance(caught.value, RayTaskError)
    return caught.value


def test_an_error_is_both_its_own_class_and_a_task_error(runtime):
    error = error_of(throw.remote(lambda: KeyError("colour", 2)), KeyError)

    assert isinstance(error, RayError)
    assert type(error).__name__ == "RayTaskError(KeyError)"
    assert type(error.cause) is KeyError
    assert error.cause.args == ("colour", 2)


def test_an_error_of_a_local_class_keeps_its_attributes_and_methods(runtime):
    class Overdrawn(Exception):
        def describe(self):
            return f"short by {self.amount}"

    def withdraw():
        error = Overdrawn()
        error.amount = 30
        raise error

    error = error_of(call.remote(withdraw), Overdrawn)

    assert error.amount == error.cause.amount == 30
    assert error.describe() == "short by 30"


def test_errors_of_the_standard_library_keep_their_fields(runtime, tmp_path):
    path = str(tmp_path / "absent")

    missing = error_of(call.remote(open, path), FileNotFoundError)
    failed = error_of(call.remote(subprocess.check_call, ["false"]), subprocess.CalledProcessError)
    garbled = error_of(call.remote(bytes.decode, b"a\xff"), UnicodeDecodeError)

    assert (failed.returncode, failed.cmd) == (1, ["false"])
    assert (missing.errno, missing.filename) == (errno.ENOENT, path)
    assert (garbled.encoding, garbled.start) == ("utf-8", 1)


def test_the_message_has_the_task_its_process_and_the_users_frames(runtime, gate):
    def innermost():
        raise ValueError("out of " + "cheese")

    @ray.remote
    def outermost():
        gate.arrive()
        innermost()

    message = str(error_of(outermost.remote()))

    assert "outermost()" in message.splitlines()[0]
    assert f"pid={gate.arrivals()[0]}" in message
    assert os.path.basename(__file__) in message
    assert message.index("in outermost") < message.index("in innermost")
    assert "ValueError: out of cheese" in message


def test_the_message_uses_the_name_option(runtime):
    assert "monthly-report" in str(error_of(throw.options(name="monthly-report").remote(KeyError)))


def test_the_message_has_no_frame_of_the_runtime(runtime):
    refs = {
        "direct": throw.remote(KeyError),
        "nested": call.remote(lambda: ray.get(throw.remote(KeyError))),
        "argument": call.remote(print, throw.remote(KeyError)),
        "misuse": call.remote(lambda: ray.get("not a ref")),
    }

    for route, ref in refs.items():
        assert f'File "{os.path.dirname(ray.__file__)}{os.sep}' not in str(error_of(ref)), route


def test_the_message_shows_a_chained_error(runtime):
    def translate():
        try:
            int("twelve")
        except ValueError as error:
            raise LookupError("no such row") from error

    message = str(error_of(call.remote(translate), LookupError))

    assert "invalid literal for int()" in message
    assert "LookupError: no such row" in message


def test_an_error_passes_up_through_nested_tasks(runtime):
    def parent():
        return ray.get(throw.remote(lambda: KeyError("deep")))

    def grandparent():
        return ray.get(call.remote(parent))

    error = error_of(call.remote(grandparent), KeyError)

    assert type(error).__name__ == "RayTaskError(KeyError)"
    assert type(error.cause) is KeyError
    assert error.cause.args == ("deep",)
    for frame in "in grandparent", "in parent", "in throw":
        assert frame in str(error)


def test_a_failed_argument_fails_the_task_without_running_it(runtime, gate):
    record = ray.remote(lambda value: gate.arrive())
    failed = throw.remote(lambda: KeyError("upstream"))

    error = error_of(record.remote(value=record.remote(failed)), KeyError)

    assert error.cause.args == ("upstream",)
    assert "in throw" in str(error)
    assert "input arguments for this task could not be computed" in str(error)
    assert gate.arrivals() == []


def test_an_error_travels_down_a_long_chain(runtime, gate):
    ref = throw.remote(lambda: gate.pass_through() or KeyError("first link"))
    for _ in range(1200):
        ref = call.remote(abs, ref)

    gate.open()

    assert error_of(ref, KeyError).cause.args == ("first link",)


def test_a_crashed_argument_fails_the_task_with_the_crash(runtime):
    crashed = call.options(max_retries=0).remote(os._exit, 1)

    error = error_of(call.remote(print, crashed), WorkerCrashedError)

    assert type(error.cause) is WorkerCrashedError


def test_a_task_can_catch_the_error_of_a_ref_inside_its_argument(runtime):
    def recover(box):
        try:
            ray.get(box[0])
        except KeyError as error:
            return error.cause.args

    assert ray.get(call.remote(recover, [throw.remote(lambda: KeyError("boxed"))])) == ("boxed",)


def test_every_return_of_a_failed_task_raises_every_time(runtime):
    refs = throw.options(num_returns=2).remote(lambda: KeyError("again"))

    assert [error_of(ref, KeyError).cause.args for ref in refs * 2] == [("again",)] * 4


def test_an_exception_that_is_returned_or_put_is_a_value(runtime):
    values = ray.get([call.remote(ValueError, "returned"), ray.put(KeyError("put"))])

    assert [repr(value) for value in values] == ["ValueError('returned')", "KeyError('put')"]


def test_unusual_errors_are_reported_and_the_task_is_not_run_again(runtime, gate):
    class Abort(BaseException):
        pass

    def abort(kind):
        gate.arrive()
        raise kind()

    kinds = [Abort, GeneratorExit, asyncio.TimeoutError, RecursionError]

    assert [type(error_of(call.remote(abort, kind), kind).cause) for kind in kinds] == kinds
    assert len(gate.arrivals()) == len(kinds)


def test_an_http_error_is_rebuilt(runtime):
    ref = throw.remote(lambda: urllib.error.HTTPError("file:///x", 404, "Not Found", {}, None))

    error = error_of(ref, urllib.error.HTTPError)

    assert error.code == 404
    assert "HTTP Error 404: Not Found" in str(error)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_an_exception_group_keeps_its_members(runtime):
    group = ExceptionGroup  # noqa: F821

    error = error_of(throw.remote(lambda: group("two", [KeyError("a"), OSError("b")])), group)

    assert [type(member) for member in error.exceptions] == [KeyError, OSError]
    assert [member.args for member in error.subgroup(OSError).exceptions] == [("b",)]
    assert "KeyError: 'a'" in str(error)


def test_an_error_with_read_only_args_is_rebuilt(runtime):
    class Frozen(Exception):
        @property
        def args(self):
            return ("fixed",)

    assert error_of(throw.remote(Frozen), Frozen).cause.args == ("fixed",)


def test_an_error_is_rebuilt_without_its_constructor(runtime):
    class Rejected(Exception):
        def __init__(self, row, *, reason):
            super().__init__(f"row {row} is {reason}")
            self.row = row

    error = error_of(throw.remote(lambda: Rejected(7, reason="empty")), Rejected)

    assert error.row == 7
    assert str(error.cause) == "row 7 is empty"


def test_an_error_that_holds_a_lock_keeps_its_class_and_text(runtime):
    class Busy(Exception):
        def __init__(self):
            super().__init__("the printer is " + "busy")
            self.lock = threading.Lock()

    error = error_of(throw.remote(Busy), Busy)

    assert "Busy: the printer is busy" in str(error)
    assert "in throw" in str(error)


def test_an_error_whose_class_the_caller_lacks_arrives_as_text(runtime, tmp_path):
    (tmp_path / "only_in_the_worker.py").write_text("class Private(Exception): pass")

    def fail():
        sys.path.append(str(tmp_path))
        raise __import__("only_in_the_worker").Private("worker " + "side")

    with pytest.raises(RayError, match="Private: worker side") as caught:
        ray.get(call.remote(fail))

    assert "in fail" in str(caught.value)


def test_an_error_whose_class_refuses_subclasses_is_a_plain_task_error(runtime):
    class Final(Exception):
        def __init_subclass__(cls):
            raise TypeError("Final is final")

    assert type(error_of(throw.remote(Final)).cause) is Final


def test_an_error_with_a_broken_or_unencodable_message_arrives(runtime):
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError("no words")

    surrogate = error_of(throw.remote(lambda: ValueError("name\udcff")), ValueError)

    assert surrogate.cause.args == ("name\udcff",)
    assert "Mute" in str(error_of(throw.remote(Mute), Mute))


def test_an_unpicklable_result_fails_the_task(runtime):
    assert "_thread.lock" in str(error_of(call.remote(threading.Lock), TypeError))


def test_an_argument_that_cannot_be_unpickled_fails_the_task(runtime):
    class Trap:
        def __reduce__(self):
            return int, ("not a number",)

    assert "not a number" in str(error_of(call.remote(print, Trap())))


def test_a_result_that_cannot_be_unpickled_raises_in_get(runtime):
    class Trap:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(exceptions.RaySystemError, match="not a number"):
        ray.get(call.remote(Trap))


def test_a_task_error_survives_pickling(runtime):
    error = error_of(throw.remote(lambda: KeyError("kept")))

    copy = pickle.loads(pickle.dumps(error))

    assert isinstance(copy, RayTaskError)
    assert isinstance(copy, KeyError)
    assert copy.cause.args == ("kept",)
    assert str(copy) == str(error)


def test_the_runtimes_own_errors_survive_pickling(runtime, gate):
    pending, cancelled = call.remote(gate.pass_through), call.remote(gate.pass_through)
    ray.cancel(cancelled)
    crashed = call.options(max_retries=0).remote(os._exit, 1)

    for kind, ref, timeout in [
        (exceptions.GetTimeoutError, pending, 0),
        (exceptions.TaskCancelledError, cancelled, PATIENCE),
        (WorkerCrashedError, crashed, PATIENCE),
    ]:
        with pytest.raises(kind) as caught:
            ray.get(ref, timeout=timeout)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, kind)
        assert isinstance(copy, RayError)
        assert str(copy) == str(caught.value)
