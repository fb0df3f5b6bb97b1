"""Collectives among the ranks of one host give the right values."""

import os
import sys

import numpy as np
import pytest

import localray as ray
from localray.util import collective
from localray.util.collective.shared_memory import SLOT_SIZE
from localray.util.collective.types import Backend, ReduceOp
from tests.support import run_driver
from tests.util.collective.support import Rank, drill, group_of, join, needs_torch, on_each

SEVERAL_PIECES = 5 * SLOT_SIZE // 8 + 3  # Of float32, with a short last one.


def strided(array):
    spread = np.zeros(2 * len(array), array.dtype)
    spread[::2] = array
    return spread[::2]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_operation_gives_what_numpy_does_and_imports_no_torch(runtime, size):
    def program(rank):
        checks = [drill(rank, count) for count in (0, 1, SEVERAL_PIECES)]
        for dtype in ("float16", "float64", "int8", "uint8", "int32", "int64", "bool", ">f4"):
            checks.append(drill(rank, 7, dtype, ops=ReduceOp))
        checks += [drill(rank, 7, "complex64"), drill(rank, 7, "uint16", ops=())]
        return min(*checks, drill(rank, 7, wrap=strided)), "torch" in sys.modules

    for checks, has_torch in on_each(group_of(size), program):
        assert checks >= 2 and not has_torch


def test_all_ranks_get_the_same_bits_step_after_step(runtime):
    def program(rank):
        generator, sums = np.random.default_rng(rank), []
        for count in [5, 40_000] * 100:
            collective.allreduce(values := generator.normal(size=count).astype("float32"))
            sums.append(values[::1000].tobytes())
        return sums

    generators = [np.random.default_rng(rank) for rank in range(3)]
    expected = [
        sum(each.normal(size=count).astype("float32") for each in generators)[::1000].tobytes()
        for count in [5, 40_000] * 100
    ]
    assert on_each(group_of(3), program) == [expected] * 3


def test_shapes_and_layouts_are_kept(runtime):
    def program(rank, received):
        grid = np.arange(6.0).reshape(2, 3)
        collective.allreduce(mixed := np.asfortranarray(grid) if rank else grid.copy())
        collective.allreduce(scalar := np.array(rank + 1.0))
        collective.broadcast(flat := np.zeros(6) if rank else received)
        with np.errstate(all="raise"):
            collective.allreduce(overflown := np.array([np.inf if rank else -np.inf]))
        return mixed.tolist(), float(scalar), flat.sum(), bool(np.isnan(overflown[0]))

    results = on_each(group_of(2), program, np.ones((2, 3)))

    assert results == [([[0, 2, 4], [6, 8, 10]], 3, 6, True)] * 2


@needs_torch
def test_tensors_work_beside_arrays_and_nccl_is_refused_without_cuda(runtime):
    def program(rank):
        import torch

        def as_type(dtype):
            return lambda array: torch.tensor(array).to(dtype)

        drill(rank, 7, wrap=as_type(torch.float32), ops=ReduceOp)
        drill(rank, 7, wrap=as_type(torch.bfloat16), ops=ReduceOp)
        drill(
            rank,
            7,
            wrap=lambda array: (
                torch.from_numpy(strided(array)).bfloat16().repeat_interleave(2)[::2]
            ),
        )
        weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3)).T
        collective.allreduce(weight if rank else np.ones((3, 2), "float32"))
        with pytest.raises(TypeError, match="to_dense"):
            collective.allreduce(torch.eye(2).to_sparse())
        if not collective.nccl_available():
            with pytest.raises(RuntimeError, match="pass backend='gloo'"):
                collective.init_collective_group(2, rank, group_name="gpus")
        return weight.tolist()

    assert on_each(group_of(2), program)[1] == [[1, 4], [2, 5], [3, 6]]


def test_a_declared_group_is_joined_by_the_first_operation(runtime):
    def standing(_):
        size = collective.get_collective_group_size("made")
        return collective.get_rank("made"), size, collective.is_group_initialized("made")

    def program(number):
        collective.broadcast(values := np.array([number]), 0, "made")
        return int(values[0])

    *ranks, outsider = (Rank.remote() for _ in range(3))
    collective.create_collective_group(ranks, 2, [1, 0], Backend.GLOO, "made")

    assert on_each([*ranks, outsider], standing) == [(1, 2, False), (0, 2, False), (-1, -1, False)]
    assert on_each(ranks, program) == [1, 1]
    assert on_each(ranks, standing) == [(1, 2, True), (0, 2, True)]
    with pytest.raises(RuntimeError, match="twice"):
        collective.create_collective_group(ranks, 2, [0, 1], "gloo", "made")

    on_each(ranks, lambda _: collective.destroy_collective_group("made"))
    assert on_each(ranks, standing) == [(-1, -1, False)] * 2
    collective.create_collective_group(ranks, 2, [0, 1], "gloo", "made")
    assert on_each(ranks, program) == [0, 0]


def test_groups_overlap_and_a_name_can_be_used_again_with_nothing_left(runtime):
    def total(_, name):
        collective.allreduce(values := np.ones(1), name)
        return values[0]

    def holdings(_):
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:")

    def come_and_go(rank):
        for _ in range(20):
            collective.init_collective_group(3, rank, "gloo")
            assert total(rank, "default") == 3
            collective.destroy_collective_group()

    ranks = [Rank.remote() for _ in range(3)]
    join(ranks[1:], "pair")
    before = on_each(ranks, holdings)

    on_each(ranks, come_and_go)

    assert on_each(ranks, holdings) == before
    assert on_each(ranks[1:], total, "pair") == [2, 2]


@pytest.mark.parametrize("local_mode", [False, True])
def test_a_driver_may_be_a_rank_and_its_group_ends_with_its_runtime(local_mode):
    def program(rank):
        collective.init_collective_group(2, rank, "gloo")
        return drill(rank, 3)

    ray.init("local", num_cpus=1, local_mode=local_mode)
    other = ray.remote(program).remote(1)

    assert program(0) < ray.get(other)
    ray.shutdown()
    assert not collective.is_group_initialized("default")


def test_bad_arguments_are_refused_and_leave_the_group_whole(runtime):
    ones, frozen = np.ones(2), np.ones(2)
    frozen.flags.writeable = False
    init, create = collective.init_collective_group, collective.create_collective_group
    actor = Rank.remote()
    init(1, 0, "gloo")

    for error, text, function, *arguments in [
        (RuntimeError, "twice", init, 1, 0, "gloo"),
        (ValueError, "from 0 to 1", init, 2, 2, "gloo", "other"),
        (ValueError, "at least 1", init, 0, 0, "gloo", "other"),
        (TypeError, "must be an integer", init, 2.0, 0, "gloo", "other"),
        (ValueError, "Unrecognized backend", init, 1, 0, "mpi", "other"),
        (ValueError, "non-empty", init, 1, 0, "gloo", ""),
        (ValueError, "gloo_timeout", init, 1, 0, "gloo", "other", 0),
        (RuntimeError, "1 different actors", create, [actor, actor], 2, [0, 1], "gloo", "other"),
        (RuntimeError, r"ranks \[1\]", create, [actor], 1, [1], "gloo", "other"),
        (TypeError, "handles of actors", create, [Rank], 1, [0], "gloo", "other"),
        (RuntimeError, "'other' is not initialized", collective.barrier, "other"),
        (RuntimeError, "Unrecognized tensor type 'list'", collective.allreduce, [1]),
        (ValueError, "read-only.*copy", collective.allreduce, frozen),
        (TypeError, "arrays of numbers", collective.broadcast, np.array([None])),
        (TypeError, "SUM of int16", collective.allreduce, np.ones(2, "int16")),
        (TypeError, "ReduceOp", collective.allreduce, ones, "default", "sum"),
        (ValueError, "src_rank must be from 0 to 0", collective.broadcast, ones, 1),
        (RuntimeError, "itself", collective.send, ones, 0),
        (RuntimeError, "must be a list", collective.allgather, ones, ones),
        (RuntimeError, "each of the 1 ranks, but has 2", collective.allgather, [ones] * 2, ones),
        (RuntimeError, r"float64 \(3,\)", collective.reducescatter, ones, [np.ones(3)]),
    ]:
        with pytest.raises(error, match=text):
            function(*arguments)

    assert drill(0, 2)


def test_it_has_rays_paths_under_the_alias(tmp_path):
    source = """
        import localray.compat.alias
        localray.compat.alias.activate()

        import ray.util.collective as col
        from ray.util.collective.collective import allreduce
        from ray.util.collective.types import Backend, ReduceOp

        print(allreduce is col.allreduce, Backend("gloo"), col.types.ReduceOp is ReduceOp)
    """

    assert run_driver(tmp_path, source)[0] == "True GLOO True\n"
