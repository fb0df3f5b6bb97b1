"""Collective operations among actors, on numpy arrays and torch tensors.

collective       the public functions, and the checks of their arguments
calls, arrays    what a rank asks for; the memory that it asks it of
group, route     one rank's end of a group; the way that it chooses for each call
joining, mesh    how the ranks find each other; how they meet before each step
shared_memory    moves values within a host
torch_backend    moves values between hosts and between GPUs
"""

from localray.util.collective.collective import (
    allgather,
    allreduce,
    barrier,
    broadcast,
    create_collective_group,
    destroy_collective_group,
    get_collective_group_size,
    get_rank,
    gloo_available,
    init_collective_group,
    is_backend_available,
    is_group_initialized,
    nccl_available,
    recv,
    reduce,
    reducescatter,
    send,
)

__all__ = [
    "init_collective_group",
    "create_collective_group",
    "destroy_collective_group",
    "is_group_initialized",
    "get_rank",
    "get_collective_group_size",
    "gloo_available",
    "nccl_available",
    "is_backend_available",
    "allreduce",
    "reduce",
    "broadcast",
    "allgather",
    "reducescatter",
    "barrier",
    "send",
    "recv",
]
