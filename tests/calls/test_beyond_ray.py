"""Where localray says more than Ray does, or accepts more."""

import asyncio
import fractions
import functools
import json
import sys
import warnings

import pytest
from click.testing import CliRunner

import localray as ray
from localray.autoscaler.sdk import request_resources
from localray.cli.status import status
from localray.core import additions, gpus
from localray.dag import InputNode
from localray.testing import PortabilityWarning
from localray.util.queue import Queue
from tests.support import PATIENCE, run_driver, wait_until


def nothing(value=None):
    pass


async def coroutine():
    pass


class Plain:
    def call(self):
        pass

    def count(self, made):
        for n in range(10):
            made.arrive()
            yield n


class Async:
    async def is_canceled(self):
        return ray.get_runtime_context().is_canceled()


task, Actor = ray.remote(nothing), ray.remote(Plain)

REFUSED_BY_RAY = [
    ("empty brackets", lambda: ray.remote()),
    ("remote(target, **options)", lambda: ray.remote(nothing, num_cpus=1)),
    ("`async def` task", lambda: ray.remote(coroutine)),
    ("not a plain function", lambda: ray.remote(functools.partial(nothing, 1))),
    ("result of options()", lambda: task.options(num_cpus=1).options(name="a")),
    ("result of options()", lambda: Actor.options(num_cpus=1).options(name="a")),
    ("result of options()", lambda: Actor.remote().call.options(name="a").options(name="b")),
    ("concurrency_groups", lambda: Actor.options(concurrency_groups={"io": 1})),
    ("a fraction", lambda: task.options(num_cpus=fractions.Fraction(1, 2))),
    ("None for an option", lambda: ray.remote(retry_exceptions=None)(nothing)),
    ("not an Exception", lambda: task.options(retry_exceptions=[KeyboardInterrupt])),
    ("custom resources", lambda: task.options(resources={"memory": 1})),
    ("in @method", lambda: ray.method(name="a")),
    ("outside a `with`", lambda: task.bind(InputNode()).execute(1)),
]


def test_what_ray_refuses_works_and_is_flagged_at_its_line(runtime, monkeypatch):
    monkeypatch.setenv(additions.CHECK, "1")

    for phrase, usage in REFUSED_BY_RAY:
        with pytest.warns(PortabilityWarning) as caught:
            usage()
        [warning] = caught
        assert "Ray refuses" in str(warning.message) and phrase in str(warning.message)
        assert (warning.filename, warning.lineno) == (__file__, usage.__code__.co_firstlineno)


def test_what_ray_refuses_in_an_actor_is_flagged_in_the_driver(runtime, monkeypatch):
    monkeypatch.setattr("localray.client.portability.inbox", inbox := [])

    assert ray.get(ray.remote(Async).remote().is_canceled.remote()) is False

    assert "is_canceled() in an async actor" in wait_until(lambda: inbox, "it is flagged")[0]


def test_the_ways_of_our_own_libraries_are_not_flagged(runtime, monkeypatch):
    monkeypatch.setenv(additions.CHECK, "1")

    with warnings.catch_warnings():
        warnings.simplefilter("error", PortabilityWarning)
        Queue(actor_options={"num_cpus": 0}).put(1)
        with ray.util.Executor(1) as executor:
            assert executor.submit(abs, -1).result() == 1


def test_an_error_that_has_gained_a_class_keeps_its_old_one(runtime):
    for mistake, error in [
        (lambda: ray.remote(3), TypeError),
        (lambda: ray.remote(abs, 1), TypeError),
        (lambda: ray.method(3), TypeError),
        (lambda: ray.method(retries=1), ValueError),
        (lambda: Actor.remote().call.options(retries=1), ValueError),
        (lambda: task.options(num_returns="all"), ValueError),
        (lambda: ray.get_actor(None), TypeError),
    ]:
        with pytest.raises(error):
            mistake()


def test_a_call_in_a_group_of_size_0_is_refused_since_it_could_never_run(runtime):
    @ray.remote(concurrency_groups={"io": 0})
    class Reader(Plain):
        @ray.method(concurrency_group="io")
        def fetch(self):
            pass

    reader = Reader.remote()

    for call in reader.fetch.remote, lambda: reader.call.options(concurrency_group="io"):
        with pytest.raises(ValueError, match="size of 1 or more"):
            call()
    assert ray.get(reader.call.remote()) is None


def test_an_actors_limit_on_unread_items_holds_each_of_its_generators_back(runtime, gate):
    actor = Actor.options(_actor_generator_backpressure_num_objects=2).remote()

    refs = actor.count.remote(gate)
    gate.wait_for_arrivals(2)

    assert not ray.wait([refs.completed()], timeout=0.2)[0]
    assert len(gate.arrivals()) == 2
    assert ray.get(list(refs)) == list(range(10))


def test_the_next_ref_can_be_awaited_with_a_timeout_on_a_loop(runtime, gate):
    refs = ray.remote(lambda: (yield gate.pass_through())).remote()

    assert asyncio.run(refs._next_async(0.01)).is_nil()
    gate.open()

    assert ray.get(asyncio.run(refs._next_async(PATIENCE))) is None


def test_asyncio_waits_for_refs_on_every_python(runtime, gate):
    slow = ray.remote(lambda: gate.pass_through() or "slow").remote()
    failing = ray.remote(lambda: 1 / 0).remote()

    async def until_one_fails():
        (done,), (pending,) = await asyncio.wait([slow, failing], return_when="FIRST_EXCEPTION")
        assert isinstance(done.exception(), ZeroDivisionError) and not pending.done()
        assert await asyncio.wait([pending], timeout=0.01) == (set(), {pending})
        pending.cancel()

    async def until_done():
        (done,), _ = await asyncio.wait([slow])
        return done.result(), await done

    assert not any(hasattr(slow, name) for name in ("add_done_callback", "cancel", "result"))
    asyncio.run(until_one_fails())
    gate.open()
    assert asyncio.run(until_done()) == ("slow", "slow")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Ray takes them too")
def test_refs_in_asyncio_wait_are_flagged(runtime, monkeypatch):
    monkeypatch.setenv(additions.CHECK, "1")

    with pytest.warns(PortabilityWarning, match="Ray refuses refs in asyncio.wait"):
        asyncio.run(asyncio.wait([task.remote()]))


def test_a_deadline_that_has_passed_is_not_taken_for_no_limit(runtime):
    with pytest.raises(ValueError, match="non-negative"):
        ray.get(task.remote(), timeout=-0.5)


def test_get_actor_says_in_which_namespace_the_name_is(runtime):
    actor = Actor.options(name="cache", namespace="shop").remote()

    with pytest.raises(ValueError, match=r"Failed to look up.*namespace='shop'"):
        ray.get_actor("cache")
    with pytest.raises(ValueError, match="never created"):
        ray.get_actor("other")
    assert ray.get_actor("cache", namespace="shop") == actor


def test_status_shows_the_last_request_for_resources(runtime):
    def shown(*flags):
        return CliRunner().invoke(status, ["--address", runtime["address"], *flags]).output

    request_resources(num_cpus=9)
    bundles = [{"CPU": 1}, {"GPU": 1}, {"GPU": 1}]
    request_resources(64, bundles, [{}, {"zone": "a"}, {"zone": "a"}])

    assert "  65 of {CPU: 1}\n  2 of {GPU: 1} on nodes with {'zone': 'a'}\n" in shown()
    request_resources()
    assert "Requested" not in shown()
    assert json.loads(shown("--format=json"))["requested"] == []


@pytest.mark.parametrize(
    ("visible", "wanted", "devices"),
    [("a,b,c", 2, ["a", "b"]), ("0, gpu-x", 2, ["0", "gpu-x"]), ("a,b", None, [])],
)
def test_gpus_that_are_asked_for_may_have_any_names(visible, wanted, devices):
    assert gpus.choose(wanted, 4, {gpus.VISIBLE: visible}) == devices


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_cannot_be_asked_for(visible):
    with pytest.raises(ValueError, match="allows only 0"):
        gpus.choose(1, 4, {gpus.VISIBLE: visible})


def test_a_reload_is_noticed_unless_it_changes_nothing_or_workers_are_renewed(tmp_path):
    (tmp_path / "prices.py").write_text("TEA = 1")
    source = """
        import importlib, pathlib, time
        import localray as ray
        import prices

        def edit(text):
            time.sleep(0.02)  # The clock of files may be a tick behind.
            pathlib.Path(prices.__file__).write_text(text)
            importlib.reload(prices)

        ray.init(num_cpus=1)
        tea = ray.remote(lambda: prices.TEA)
        ray.get(tea.remote())
        importlib.reload(prices)
        ray.get(tea.remote())
        edit("TEA = 22")
        ray.util.renew_workers()
        assert ray.get(tea.remote()) == 22
        if {}:
            edit("TEA = 333")
            ray.get([tea.remote(), tea.remote()])
    """

    assert run_driver(tmp_path, source.format(False))[1] == ""
    _, stderr = run_driver(tmp_path, source.format(True))

    assert stderr.count("has reloaded prices") == 1 and "renew_workers()" in stderr
