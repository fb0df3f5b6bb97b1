"""Plain actors: state, call order, classes, options, handles and bad input."""

import copy
import os

import pytest

import localray as ray
from localray.exceptions import PendingCallsLimitExceeded, RayActorError, RayTaskError
from tests.in_workers.order import Log
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@ray.remote
def after(gate, value):
    gate.pass_through()
    if isinstance(value, Exception):
        raise value
    return value


def free_cpus():
    return ray.available_resources().get("CPU", 0)


def test_each_actor_has_its_own_state_and_process():
    first, second = Log.remote("a"), Log.remote()

    assert ray.get([first.add.remote("b"), second.add.remote(entry="c")]) == [2, 1]
    assert ray.get([first.read.remote(), second.read.remote()]) == [["a", "b"], ["c"]]
    assert len({os.getpid(), *ray.get([first.pid.remote(), second.pid.remote()])}) == 3


def test_calls_of_any_size_run_in_the_order_of_submission():
    log = Log.remote()
    entries = [bytes(200_000) if n % 50 == 0 else n for n in range(300)]

    assert ray.get([log.add.remote(entry) for entry in entries]) == list(range(1, 301))
    assert ray.get(log.read.remote()) == entries


def test_a_slow_argument_holds_back_only_its_own_caller(gate):
    @ray.remote
    def add(log, entry):
        return ray.get(log.add.remote(entry))

    log = Log.remote()
    log.add.remote(after.remote(gate, "slow"))
    log.add.remote("quick")

    assert ray.get(add.remote(log, "other caller")) == 1
    gate.open()
    assert ray.get(log.read.remote()) == ["other caller", "slow", "quick"]


def test_a_failed_argument_fails_its_call_and_stalls_no_other(gate):
    log = Log.remote()
    failed = log.add.remote(after.remote(gate, ZeroDivisionError("bad argument")))
    later = log.add.remote("later")
    gate.open()

    assert ray.get(later) == 1
    with pytest.raises(ZeroDivisionError, match="bad argument"):
        ray.get(failed)


def test_a_call_can_take_the_result_of_the_call_before():
    log = Log.remote()
    ref = 0
    for _ in range(20):
        ref = log.add.remote(ref)

    assert ray.get(log.read.remote()) == list(range(20))


def test_an_exception_in_a_method_leaves_the_actor_alive():
    log = Log.remote("kept")

    with pytest.raises(KeyError, match="no such entry") as caught:
        ray.get(log.fail.remote())

    assert isinstance(caught.value, RayTaskError)
    assert "Log.fail()" in str(caught.value)
    assert ray.get(log.read.remote()) == ["kept"]


def test_errors_show_the_repr_of_the_actor():
    @ray.remote
    class Shard:
        def __init__(self, number):
            self.number = number

        def __repr__(self):
            return f"Shard number {self.number}"

        def fail(self):
            raise ValueError

    with pytest.raises(ValueError, match="Shard number 7"):
        ray.get(Shard.remote(7).fail.remote())


def test_a_constructor_gets_values_for_refs_but_not_for_nested_refs(gate):
    nested = ray.put("nested")
    log = Log.remote(ray.put("stored"), after.remote(gate, "pending"), [nested])
    entries = log.read.remote()
    gate.open()

    assert ray.get(entries) == ["stored", "pending", [nested]]


def test_a_failed_constructor_argument_fails_every_call(gate):
    log = Log.remote(after.remote(gate, ZeroDivisionError("bad argument")))
    early = log.read.remote()
    gate.open()

    with pytest.raises(RayActorError, match="bad argument"):
        ray.get(early)
    with pytest.raises(RayActorError):
        ray.get(log.read.remote())


def test_methods_are_inherited_and_super_works():
    class Base:
        def __init__(self, name):
            self.name = name

        def greet(self):
            return f"hello {self.name}"

        def _private(self):
            return type(self).__name__

    @ray.remote
    class Loud(Base):
        def __init__(self, name):
            super().__init__(name * 2)

        def greet(self):
            return super().greet().upper()

    loud = Loud.remote("a")

    assert ray.get([loud.greet.remote(), loud._private.remote()]) == ["HELLO AA", "Loud"]


def test_static_class_and_special_methods_can_be_called():
    class Scale:
        factor = 10

        @staticmethod
        def double(x):
            return 2 * x

        @classmethod
        def by_factor(cls, x):
            return cls.factor * x

        def __call__(self, x, *, times):
            return x * times

    scale = ray.remote(Scale).remote()
    calls = [scale.double.remote(3), scale.by_factor.remote(3), scale.__call__.remote(3, times=4)]

    assert ray.get(calls) == [6, 30, 12]
    assert Scale()(1, times=2) == 2  # The class itself is still an ordinary one.


def test_an_actor_can_start_another_of_its_own_class():
    @ray.remote
    class Node:
        def depth(self, remaining):
            if not remaining:
                return 0
            child = Node.remote()
            return 1 + ray.get(child.depth.remote(remaining - 1))

    root = Node.remote()

    assert ray.get(root.depth.remote(2)) == 2


def test_num_returns_comes_from_the_decorator_or_from_one_call():
    @ray.remote
    class Divider:
        @ray.method(num_returns=2)
        def divide(self, a, b):
            return divmod(a, b)

    @ray.remote
    def use(divider):
        return ray.get(divider.divide.remote(9, 4))

    divider = Divider.remote()

    assert ray.get(divider.divide.options(num_returns=1).remote(7, 2)) == (3, 1)
    assert ray.get(divider.divide.remote(7, 2)) == [3, 1]
    assert ray.get(use.remote(divider)) == [2, 1]
    with pytest.raises(ValueError, match="num_returns=3"):
        ray.get(divider.divide.options(num_returns=3).remote(7, 2))


def test_a_call_with_no_returns_still_runs():
    log = Log.remote()

    assert log.add.options(num_returns=0).remote("entry") is None
    assert ray.get(log.read.remote()) == ["entry"]


def test_each_holder_of_a_handle_keeps_its_own_order():
    @ray.remote
    def write(log, writer):
        ray.get([log.add.remote((writer, n)) for n in range(30)])

    log = Log.remote()
    ray.get([write.remote(log, writer) for writer in "abc"])
    entries = ray.get(log.read.remote())

    for writer in "abc":
        assert [n for name, n in entries if name == writer] == list(range(30))


def test_handles_of_one_actor_are_equal_however_they_travelled():
    log, other = Log.options(name="log").remote(), Log.remote()
    copies = [
        ray.get(ray.remote(lambda handle: handle).remote(log)),
        ray.get(ray.remote(lambda: log).remote()),
        ray.get(ray.put({"log": log}))["log"],
        ray.get_actor("log"),
        copy.deepcopy(log),
    ]

    assert all(isinstance(handle, ray.actor.ActorHandle) for handle in copies)
    assert {log, *copies} == {log}
    assert log != other
    assert log != "log"
    assert [ray.get(handle.add.remote(None)) for handle in copies] == [1, 2, 3, 4, 5]


def test_a_method_of_a_handle_can_be_passed_to_a_task():
    @ray.remote
    def call(method):
        return ray.get(method.remote("entry"))

    log = Log.remote()

    assert isinstance(Log, ray.actor.ActorClass)
    assert isinstance(log.add, ray.actor.ActorMethod)
    assert ray.get(call.remote(log.add)) == 1


def test_ray_ready_waits_for_the_constructor(gate):
    @ray.remote
    class Slow:
        def __init__(self):
            gate.pass_through()

    slow = Slow.remote()
    ready = slow.__ray_ready__.remote()
    gate.wait_for_arrivals()

    assert ray.wait([ready], timeout=0.05) == ([], [ready])
    gate.open()
    assert ray.get(ready) is True


def test_ray_call_runs_a_function_on_the_instance():
    log = Log.remote("a")
    call = log.__ray_call__.remote(lambda self, b, *, c: [*self.entries, b, c], ray.put("b"), c="c")

    assert ray.get(call) == ["a", "b", "c"]


def test_an_actor_knows_its_own_id_name_and_handle():
    def identify(self):
        context = ray.get_runtime_context()
        return context.get_actor_id(), context.get_actor_name(), context.current_actor

    log = Log.options(name="journal").remote()
    actor_id, name, handle = ray.get(log.__ray_call__.remote(identify))

    assert (actor_id, name, handle) == (log._actor_id.hex(), "journal", log)
    assert isinstance(log._actor_id, ray.ActorID)
    assert repr(log) == f"Actor(Log, {actor_id})"
    assert ray.get(handle.add.remote("entry")) == 1


def test_a_method_knows_its_task_id_and_name():
    @ray.remote
    class Mirror:
        def look(self):
            context = ray.get_runtime_context()
            return context.get_task_id(), context.get_task_name(), context.get_job_id()

    mirror = Mirror.remote()
    plain, named = mirror.look.remote(), mirror.look.options(name="glance").remote()
    job = ray.get_runtime_context().get_job_id()

    assert ray.get(plain) == (plain.task_id().hex(), "Mirror.look", job)
    assert ray.get(named) == (named.task_id().hex(), "glance", job)


def test_outside_an_actor_there_is_no_current_actor():
    @ray.remote
    def actor_id():
        return ray.get_runtime_context().get_actor_id()

    assert ray.get(actor_id.remote()) is None
    with pytest.raises(RuntimeError, match="only available in an actor"):
        _ = ray.get_runtime_context().current_actor


def test_by_default_an_actor_holds_no_cpu(gate):
    logs = [Log.remote() for _ in range(3)]
    calls = [log.hold.remote(gate) for log in logs]

    assert len(set(gate.wait_for_arrivals(3))) == 3
    wait_until(lambda: free_cpus() == 2, "both CPUs are free")
    gate.open()
    assert ray.get(calls) == [None] * 3


def test_an_actor_holds_the_cpus_it_asks_for_until_it_dies():
    holder = Log.options(num_cpus=1.5).remote()
    assigned = holder.__ray_call__.remote(
        lambda self: ray.get_runtime_context().get_assigned_resources()
    )
    assert ray.get(assigned) == {"CPU": 1.5}
    wait_until(lambda: free_cpus() == 0.5, "the actor holds its CPUs")

    waiting = Log.options(num_cpus=1).remote()
    call = waiting.add.remote("entry")
    assert ray.wait([call], timeout=0.05) == ([], [call])

    ray.kill(holder)
    assert ray.get(call) == 1


def test_env_vars_reach_the_actor_and_its_tasks():
    def colours(self):
        return os.environ["COLOUR"], ray.get(ray.remote(lambda: os.environ["COLOUR"]).remote())

    log = Log.options(runtime_env={"env_vars": {"COLOUR": "teal"}}).remote()

    assert ray.get(log.__ray_call__.remote(colours)) == ("teal", "teal")


def test_max_pending_calls_refuses_a_call_until_there_is_room(gate):
    log = Log.options(max_pending_calls=2).remote()
    pending = [log.hold.remote(gate), log.add.remote("accepted")]

    with pytest.raises(PendingCallsLimitExceeded):
        log.add.remote("refused")

    gate.open()
    ray.get(pending)
    assert ray.get(log.read.remote()) == ["accepted"]


def test_misusing_a_handle_raises_at_the_call_site():
    log = Log.remote()

    with pytest.raises(TypeError, match=r"cannot be called directly.*add\.remote\(\)"):
        log.add("entry")
    with pytest.raises(AttributeError, match="entries"):
        _ = log.entries
    with pytest.raises(TypeError, match="entry"):
        log.add.remote()
    with pytest.raises(TypeError, match="colour"):
        log.add.remote("entry", colour="red")
    assert ray.get(log.read.remote()) == []


def test_misusing_an_actor_class_raises_at_the_call_site():
    with pytest.raises(TypeError, match=r"cannot be instantiated directly.*Log\.remote\(\)"):
        Log()
    with pytest.raises(TypeError, match="colour"):
        Log.remote(colour="red")
    with pytest.raises(TypeError, match="Inheriting from actor classes"):

        class Diary(Log):
            pass


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("colour", "red", ValueError),
        ("max_retries", 1, ValueError),
        ("num_cpus", -1, ValueError),
        ("max_restarts", -2, ValueError),
        ("max_concurrency", -1, ValueError),
        ("lifetime", "forever", ValueError),
        ("name", "", ValueError),
        ("name", 7, TypeError),
        ("get_if_exists", True, ValueError),  # It needs a name.
    ],
)
def test_a_bad_actor_option_is_named(option, value, error):
    with pytest.raises(error, match=option):
        Log.options(**{option: value}).remote()
