"""`@serve.multiplexed`."""

import asyncio
import os

import pytest

from localray import serve
from localray.serve import multiplex
from tests.serve.test_batching import on_a_loop, outcomes, turns
from tests.support import PATIENCE, wait_until


class Replica:
    """Stands in for the replica's context, which the last test has for real."""

    def __init__(self):
        self.ids, self.hooks = set(), []
        self.on_shutdown = self.hooks.append

    def set_model_ids(self, ids):
        self.ids = set(ids)


@pytest.fixture
def replica(monkeypatch):
    replica = Replica()
    monkeypatch.setattr(multiplex, "current_replica", lambda: replica)
    monkeypatch.setattr(multiplex, "_caches", {})
    return replica


def loader(events, limit, before_loading=None):
    class Model:
        def __init__(self, id):
            self.id, self.cycle = id, self
            events.append(f"+{id}")

        def __del__(self):
            events.append(f"-{self.id}")

    @serve.multiplexed(max_num_models_per_replica=limit)
    async def load(id):
        if before_loading:
            await before_loading(id)
        return Model(id)

    return load


@on_a_loop
async def test_the_least_recently_used_model_goes_before_the_next_is_loaded(replica):
    load = loader(events := [], limit=2)

    for id in "abac":
        assert (await load(id)).id == id

    assert (events, replica.ids) == (["+a", "+b", "-b", "+c"], {"a", "c"})
    await turns()
    await replica.hooks[0]()
    assert (events[4:], replica.ids) == (["-a", "-c"], set())


@on_a_loop
async def test_a_model_in_use_is_not_finalized(replica):
    load = loader(events := [], limit=1)

    _in_use = await load("a")
    await load("b")

    assert (events, replica.ids) == (["+a", "+b"], {"b"})


@on_a_loop
async def test_requests_share_a_load_that_outlasts_the_first_of_them(replica):
    release = asyncio.Event()
    load = loader(events := [], limit=1, before_loading=lambda _: release.wait())
    first, second = asyncio.create_task(load("a")), asyncio.create_task(load("a"))
    await turns()
    assert replica.ids == {"a"}

    first.cancel()
    release.set()

    assert ((await second).id, events) == ("a", ["+a"])


@on_a_loop
async def test_no_more_models_load_at_once_than_may_be_kept(replica):
    started, release = [], asyncio.Event()
    load = loader([], limit=2, before_loading=lambda id: started.append(id) or release.wait())
    calls = asyncio.gather(*map(load, "abcd"))
    await turns()
    assert started == ["a", "b"]

    release.set()

    assert [model.id for model in await calls] == list("abcd")
    assert replica.ids == {"c", "d"}


@on_a_loop
async def test_a_failed_load_is_not_remembered(replica):
    errors = [OSError("The bucket is away.")]

    async def fail_once(id):
        if errors:
            raise errors.pop()

    load = loader([], limit=1, before_loading=fail_once)

    assert [type(error) for error in await outcomes(load("a"), load("a"))] == [OSError] * 2
    assert replica.ids == set()
    assert (await load("a")).id == "a"


@on_a_loop
async def test_a_mistake_is_named(replica):
    load = loader([], limit=1)

    empty, number, two = await outcomes(load(""), load(1), load("a", "b"))

    assert "Send the header serve_multiplexed_model_id" in str(empty)
    assert "must be a string" in str(number)
    assert "takes only a model id" in str(two)
    with pytest.raises(TypeError, match="async functions"):
        serve.multiplexed(lambda id: id)
    with pytest.raises(ValueError, match="must be positive"):
        serve.multiplexed(max_num_models_per_replica=0)


def test_outside_a_replica_it_says_so():
    with pytest.raises(RuntimeError, match="only be used within a deployment"):
        asyncio.run(loader([], limit=1)("a"))


def test_requests_for_a_model_go_to_the_replica_that_has_it(runtime, tmp_path):
    class Model:
        def __del__(self):
            (tmp_path / "unloaded").touch()

    @serve.deployment(num_replicas=2)
    class Models:
        @serve.multiplexed
        async def load(self, id):
            return Model()

        async def __call__(self):
            await self.load(serve.get_multiplexed_model_id())
            return os.getpid()

    serve.start(proxy_location="Disabled")
    models = serve.run(Models.bind())

    for id in "abc":
        model = models.options(multiplexed_model_id=id)
        assert len({model.remote().result(timeout_s=PATIENCE) for _ in range(10)}) == 1
    serve.shutdown()
    wait_until((tmp_path / "unloaded").exists, "the models are unloaded")
