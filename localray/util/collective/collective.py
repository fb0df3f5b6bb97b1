"""The public functions. A bad argument is refused here, and leaves the group as it was."""

from __future__ import annotations

import importlib.util
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from localray.actor import ActorHandle
from localray.client import current
from localray.client.client import Client
from localray.core.owners import process_state
from localray.core.text import check_name
from localray.driver.access import connected
from localray.util.collective.arrays import checked, checked_list
from localray.util.collective.calls import BARRIER, JOIN, TRANSFER, describe
from localray.util.collective.group import Group
from localray.util.collective.joining import Board, Member
from localray.util.collective.types import Backend, ReduceOp

_DECLARATION = "declaration"
_NONE, _FIRST, _REST = slice(0), slice(1), slice(1, None)  # Which of a call's arrays it writes.


class _Declaration(msgspec.Struct):
    ranks: dict[str, int]  # By the actor's id.
    backend: str
    timeout: float


# Groups


def init_collective_group(
    world_size: int,
    rank: int,
    backend: str = Backend.NCCL,
    group_name: str = "default",
    gloo_timeout: int = 30000,
) -> None:
    """Make this process the given rank of a group. With gloo, it waits for the other ranks.

    `gloo_timeout` has the milliseconds for which rank 0, or a link between hosts, may be absent.
    """
    size, backend, timeout = _settings(world_size, backend, group_name, gloo_timeout)
    member = Member(group_name, size, _rank("rank", rank, size), backend, timeout)
    if group_name in _groups():
        raise _exists_already(group_name)
    group = _enter(member)
    if backend == Backend.GLOO:
        try:
            group.run(JOIN)
        except BaseException:
            _groups().pop(group_name, None)
            raise


def create_collective_group(
    actors: Sequence[Any],
    world_size: int,
    ranks: Sequence[int],
    backend: str = Backend.NCCL,
    group_name: str = "default",
    gloo_timeout: int = 30000,
) -> None:
    """Give each actor its rank in a group, from outside. Each joins with its first operation."""
    size, backend, timeout = _settings(world_size, backend, group_name, gloo_timeout)
    for actor in actors:
        if not isinstance(actor, ActorHandle):
            raise TypeError(f"actors must be handles of actors, but one is {actor!r}.")
    ids = [actor._actor_id.hex() for actor in actors]
    if len(ids) != size or len(set(ids)) != size or sorted(ranks) != list(range(size)):
        raise RuntimeError(
            f"A group of world_size={size} needs that many actors, and the ranks 0 to {size - 1} "
            f"once each, but got {len(set(ids))} different actors and the ranks {list(ranks)}."
        )
    declaration = _Declaration(dict(zip(ids, map(int, ranks), strict=True)), backend, timeout)
    if Board(connected().context, group_name).post(_DECLARATION, declaration, overwrite=False):
        raise _exists_already(group_name)


def destroy_collective_group(group_name: str = "default") -> None:
    """Leave the group, and free its name. Each rank calls this, and none waits for another."""
    if group := _groups().pop(group_name, None):
        group.destroy()
    if client := current.client:
        Board(client.context, group_name).remove(_DECLARATION)


def is_group_initialized(group_name: str) -> bool:
    """Whether this process has joined the group."""
    return group_name in _groups()


def get_rank(group_name: str = "default") -> int:
    """This process's rank in the group, or -1 if it has none."""
    group = _groups().get(group_name)
    member = group.member if group else _declared(group_name)
    return member.rank if member else -1


def get_collective_group_size(group_name: str = "default") -> int:
    """The number of the group's ranks, or -1 if this process is none of them."""
    group = _groups().get(group_name)
    member = group.member if group else _declared(group_name)
    return member.size if member else -1


def gloo_available() -> bool:
    """Always true. Only a group on several hosts needs torch."""
    return True


def nccl_available() -> bool:
    """Whether torch is installed, and was built with NCCL."""
    if not importlib.util.find_spec("torch"):
        return False
    import torch.distributed

    return bool(torch.distributed.is_available() and torch.distributed.is_nccl_available())


def is_backend_available(backend: str) -> bool:
    """Whether a group can have this backend here."""
    name = backend.upper()
    return name == Backend.GLOO or (name == Backend.NCCL and nccl_available())


# Operations


def allreduce(tensor: Any, group_name: str = "default", op: ReduceOp = ReduceOp.SUM) -> None:
    """Combine the tensors of all ranks, and put the result into each of them."""
    group, array = _group(group_name), checked("tensor", tensor, is_written=True)
    group.run(describe("allreduce", array.dtype, array.shape, _op(op)), [array], _FIRST)


def reduce(
    tensor: Any, dst_rank: int = 0, group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Combine the tensors of all ranks into that of `dst_rank`. The others stay as they are."""
    group = _group(group_name)
    root = _rank("dst_rank", dst_rank, group.member.size)
    is_root = root == group.member.rank
    array = checked("tensor", tensor, is_written=is_root)
    call = describe("reduce", array.dtype, array.shape, _op(op), None, root)
    group.run(call, [array], _FIRST if is_root else _NONE)


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    """Copy the tensor of `src_rank` into those of the other ranks."""
    group = _group(group_name)
    root = _rank("src_rank", src_rank, group.member.size)
    is_root = root == group.member.rank
    array = checked("tensor", tensor, is_written=not is_root)
    call = describe("broadcast", array.dtype, array.shape, None, root)
    group.run(call, [array], _NONE if is_root else _FIRST)


def allgather(tensor_list: list[Any], tensor: Any, group_name: str = "default") -> None:
    """Copy each rank's `tensor` into its place in the `tensor_list` of every rank."""
    group, array = _group(group_name), checked("tensor", tensor, is_written=False)
    results = checked_list(tensor_list, group.member.size, array, is_written=True)
    group.run(describe("allgather", array.dtype, array.shape), [array, *results], _REST)


def reducescatter(
    tensor: Any, tensor_list: list[Any], group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Combine `tensor_list[n]` of all ranks into the `tensor` of rank n."""
    group, array = _group(group_name), checked("tensor", tensor, is_written=True)
    values = checked_list(tensor_list, group.member.size, array, is_written=False)
    call = describe("reducescatter", array.dtype, array.shape, _op(op))
    group.run(call, [array, *values], _FIRST)


def barrier(group_name: str = "default") -> None:
    """Wait until all ranks have called this."""
    _group(group_name).run(BARRIER)


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    """Copy the tensor to `dst_rank`. It waits until that rank calls `recv`."""
    group, array = _group(group_name), checked("tensor", tensor, is_written=False)
    ends = group.member.rank, _peer("dst_rank", dst_rank, group.member)
    group.run(describe(TRANSFER, array.dtype, array.shape, None, *ends), [array], _NONE)


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    """Fill the tensor with what `src_rank` sends."""
    group, array = _group(group_name), checked("tensor", tensor, is_written=True)
    ends = _peer("src_rank", src_rank, group.member), group.member.rank
    group.run(describe(TRANSFER, array.dtype, array.shape, None, *ends), [array], _FIRST)


# This process's groups


def _groups() -> dict[str, Group]:
    groups: dict[str, Group] = process_state().get(__name__, {})
    return groups


def _group(name: str) -> Group:
    if group := _groups().get(name):
        return group
    if member := _declared(name):
        return _enter(member)
    raise RuntimeError(
        f"The collective group {name!r} is not initialized in the process. Call "
        "init_collective_group() here, or create_collective_group() with this actor."
    )


def _declared(name: str) -> Member | None:
    """What `create_collective_group` has made of this actor."""
    if not (current.client and (actor := current.client.context.actor)):
        return None
    declaration = Board(current.client.context, name).read(_DECLARATION, _Declaration)
    if not declaration or (rank := declaration.ranks.get(actor.id.hex())) is None:
        return None
    return Member(name, len(declaration.ranks), rank, declaration.backend, declaration.timeout)


def _enter(member: Member) -> Group:
    if member.backend == Backend.NCCL and not nccl_available():
        raise RuntimeError(
            "NCCL, the default backend, needs a build of torch for CUDA, and this process has "
            "none. For values on CPUs, pass backend='gloo'."
        )
    client, state = connected(), process_state()
    if __name__ not in state:
        state[__name__] = {}
        _end_groups_with(client, state)
    group: Group = state[__name__].setdefault(member.group_name, Group(client.context, member))
    return group


def _end_groups_with(client: Client, state: dict[str, Any]) -> None:
    def end(how: Callable[[Group], None]) -> None:
        for group in state.pop(__name__, {}).values():
            how(group)

    client.after_close.append(partial(end, Group.destroy))
    client.on_abandon.append(partial(end, Group.abandon))


# Checks


def _settings(world_size: int, backend: str, name: str, timeout: float) -> tuple[int, str, float]:
    check_name("group_name", name)
    if (size := _integer("world_size", world_size)) < 1:
        raise ValueError(f"world_size must be at least 1, but got {size}.")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"gloo_timeout must be a positive number of ms, but got {timeout!r}.")
    return size, str(Backend(backend)), timeout / 1000


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but got {value!r}.") from None


def _rank(name: str, value: int, size: int) -> int:
    if not 0 <= (rank := _integer(name, value)) < size:
        raise ValueError(
            f"{name} must be from 0 to {size - 1} in a group of {size}, but is {rank}."
        )
    return rank


def _peer(name: str, value: int, member: Member) -> int:
    if (rank := _rank(name, value, member.size)) == member.rank:
        raise RuntimeError(f"{name} is {rank}, which is this process itself. Name another rank.")
    return rank


def _op(op: ReduceOp) -> ReduceOp:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be a ReduceOp of util.collective.types, but got {op!r}.")
    return op


def _exists_already(name: str) -> RuntimeError:
    return RuntimeError(
        f"Trying to initialize a group twice: {name!r} exists. Choose another group_name, or "
        "call destroy_collective_group() first."
    )
