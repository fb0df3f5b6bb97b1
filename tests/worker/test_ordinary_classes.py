"""Classes and requests that Ray takes as they are. Both engines run these."""

import asyncio
import os

import pytest

import localray as ray
from localray.util.placement_group import validate_placement_group
from localray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support import PATIENCE


def test_an_attribute_does_not_hide_the_method_of_its_name(runtime):
    @ray.remote
    class Trainer:
        def __init__(self):
            self.steps, self.model, self.scale = 7, abs, 2
            self.loss = self.other

        def steps(self):
            return self.steps

        def model(self):
            return self.model(-1)

        def loss(self):
            return "loss"

        def other(self):
            return "other"

        @staticmethod
        def scale():
            return "static"

    trainer = Trainer.remote()
    methods = trainer.steps, trainer.model, trainer.loss, trainer.scale

    assert ray.get([method.remote() for method in methods]) == [7, 1, "loss", "static"]


def test_an_async_constructor_is_awaited_on_the_loop_of_the_methods(runtime):
    @ray.remote
    class Session:
        async def __init__(self, ref):
            self.loop, self.user = asyncio.get_running_loop(), await ref[0]
            if not self.user:
                raise ValueError("nobody")

        async def describe(self):
            return self.user, self.loop is asyncio.get_running_loop()

    assert ray.get(Session.remote([ray.put("ada")]).describe.remote()) == ("ada", True)
    with pytest.raises(ray.exceptions.RayActorError, match="nobody"):
        ray.get(Session.remote([ray.put("")]).describe.remote())


@pytest.mark.init(_memory=1000)
def test_memory_is_rounded_down_to_whole_bytes(runtime):
    assert ray.get(ray.remote(memory=1000.5)(lambda: 1).remote(), timeout=PATIENCE) == 1


@pytest.mark.init(resources={"neuron_cores": 3})
def test_other_accelerators_are_handed_out_as_devices(runtime):
    @ray.remote(num_cpus=0, resources={"neuron_cores": 1})
    class Holder:
        def cores(self):
            ids = ray.get_runtime_context().get_accelerator_ids()
            assert ids["neuron_cores"] == [os.environ["NEURON_RT_VISIBLE_CORES"]]
            assert ids["TPU"] == ids["GPU"] == ray.get_gpu_ids() == []
            return ids["neuron_cores"][0]

    group = ray.util.placement_group([{"neuron_cores": 1}])
    grouped = Holder.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
    holders = [Holder.remote(), Holder.remote(), grouped.remote()]
    cores = ray.get([holder.cores.remote() for holder in holders])

    assert sorted(cores) == ["0", "1", "2"]
    ray.kill(holders[0])
    assert ray.get(Holder.remote().cores.remote()) == cores[0]


def test_a_placement_group_can_be_checked_with_no_runtime():
    validate_placement_group([{"CPU": 1}], "SPREAD")

    for arguments in ([],), ([{"CPU": 1}], "SCATTER"), ([{"CPU": 1}], "PACK", "long"):
        with pytest.raises(ValueError):
            validate_placement_group(*arguments)
    assert not ray.is_initialized()
