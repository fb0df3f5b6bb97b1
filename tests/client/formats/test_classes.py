"""A class that travels by value works where it arrives, and stays as it is where it was defined."""

import abc
import dataclasses
import enum
import pickle
import pickletools
import typing

import attrs
import cloudpickle as plain_cloudpickle
import pydantic
import pytest

import localray as ray
from localray import cloudpickle

pytestmark = pytest.mark.init(num_cpus=1)
UNSET = object()
calls = []


@ray.remote
def run(function, *args):
    return function(*args)


def trip(function, *args):
    return ray.get(run.remote(function, *args))


def kinds_of_instances():
    @dataclasses.dataclass
    class Record:
        name: str
        tags: list = dataclasses.field(default_factory=list)

    class Hidden:
        __slots__ = ("__secret", "__weakref__")

    @dataclasses.dataclass(slots=True)
    class Slotted(Hidden):
        x: int

    class Point(typing.NamedTuple):
        x: int
        y: int = 0

    class Colour(enum.Enum):
        RED = CRIMSON = 1

    class Access(enum.Flag):
        READ, WRITE, BOTH = 1, 2, 3

    class Shape(abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    class Dot(Shape, int):
        def area(self):
            return 0

    @attrs.define
    class Attrs:
        x: int
        tags: list = attrs.Factory(list)

    class Model(pydantic.BaseModel):
        x: int
        tags: list[str] = []

    return [
        *(Record("a"), Slotted(1), Point(1), Colour.CRIMSON, Access.BOTH, Dot(2)),
        *(Attrs(1), Model(x=1)),
    ]


def test_no_kind_of_class_is_changed_by_coming_back(runtime):
    for instance in kinds_of_instances():
        cls = type(instance)
        before = dict(vars(cls))

        returned = trip(lambda value: value, instance)

        assert type(returned) is cls and returned == instance
        assert [name for name, value in before.items() if vars(cls)[name] is not value] == []


def test_a_required_field_has_no_default_on_either_side(runtime):
    @dataclasses.dataclass
    class Job:
        name: str
        tries: int = 3

    def required():
        return Job, [f.name for f in dataclasses.fields(Job) if f.default is dataclasses.MISSING]

    assert trip(required) == required() == (Job, ["name"])


def test_methods_keep_their_own_globals_and_sentinels(runtime):
    class Logger:
        def log(self, text=UNSET):
            calls.append(text is UNSET)

    calls.clear()
    logger = trip(Logger)
    logger.log(UNSET)

    assert calls == [True]


def test_class_attributes_go_to_a_worker_but_never_come_back(runtime):
    class Settings:
        rate = 1

    def double(cls):
        cls.rate *= 2
        return cls, cls.rate

    assert (trip(double, Settings)[1], Settings.rate) == (2, 1)
    Settings.rate = 5
    assert (trip(double, Settings)[1], Settings.rate) == (10, 5)


def test_what_a_task_puts_in_a_blank_class_attribute_comes_back(runtime):
    class Model:
        vocabulary = None

        @classmethod
        def fit(cls):
            cls.vocabulary, cls.size = ["word"], 1
            return cls()

    model = trip(Model.fit)

    assert (model.vocabulary, model.size) == (["word"], 1)


def test_a_class_that_left_through_cloudpickle_itself_is_not_changed_either(runtime):
    class Wrapped:
        def method(self): ...

    method, data = Wrapped.method, plain_cloudpickle.dumps(Wrapped)

    assert type(trip(lambda: pickle.loads(data)())) is Wrapped
    assert Wrapped.method is method


def test_a_returning_subclass_is_not_registered_again(runtime):
    class Plugin:
        registry: typing.ClassVar = []

        def __init_subclass__(cls):
            getattr(cls, "registry", []).append(cls)  # A worker's copy may still be empty.

    class Reader(Plugin):
        pass

    trip(Reader)

    assert Plugin.registry == [Reader]


def test_a_handle_leaves_alone_the_exceptions_that_its_methods_retry(runtime):
    class FlakyError(Exception):
        def hint(self): ...

    @ray.remote
    class Service:
        @ray.method(retry_exceptions=[FlakyError])
        def serve(self): ...

    hint, service = FlakyError.hint, Service.options(name="service").remote()
    ray.get([service.serve.remote(), ray.get_actor("service").serve.remote()])

    assert FlakyError.hint is hint


def test_a_stored_class_names_only_what_will_stay():
    class Stored:
        def method(self): ...

    method, data = Stored.method, cloudpickle.dumps(Stored, protocol=2)

    ours = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in ours if name.startswith("localray")} == {
        "localray.core.classes create",
        "localray.core.classes fill",
    }
    assert pickle.loads(data).method is method
