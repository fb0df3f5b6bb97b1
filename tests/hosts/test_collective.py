"""Collectives between hosts, where gloo moves the values."""

import numpy as np

import localray as ray
from localray.util import collective
from localray.util.collective.types import ReduceOp
from tests.hosts.support import on
from tests.util.collective.support import Rank, drill, error_of, join, needs_torch, on_each, start


@needs_torch
def test_collectives_cross_hosts_and_end_when_one_is_lost(lab, impatient):
    def program(rank):
        import torch

        from localray.util.collective import torch_backend

        checks = [drill(rank, count) for count in (0, 1, torch_backend._GLOO_PIECE // 4 + 3)]
        checks += [drill(rank, 7, dtype, ops=ReduceOp) for dtype in ("float16", "int64", "bool")]
        checks += [drill(rank, 7, "complex64"), drill(rank, 7, "uint16", ops=())]
        checks.append(drill(rank, 7, wrap=lambda array: torch.tensor(array).bfloat16()))
        return min(checks) >= 2 and not torch.distributed.is_initialized()

    head, other = lab.cluster("head", "other")
    ray.init()
    ranks = join([Rank.options(**on(host)).remote() for host in (head, other, head)])
    join(ranks[:2], "pair")

    assert on_each(ranks, program) == [True] * 3
    for ref in start(ranks[:2], lambda rank: collective.allreduce(np.ones(1 + rank), "pair")):
        assert "but rank 1 called allreduce(SUM) of float64 (2,)" in error_of(ref)

    other.kill()
    for ref in start(ranks[::2], lambda _: collective.allreduce(np.ones(1))):
        assert "failed. Rank 1" in error_of(ref)
