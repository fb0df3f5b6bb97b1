"""A collective that cannot finish ends with an error, or says whom it waits for."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import localray as ray
from localray.util import collective
from localray.util.collective import mesh
from tests.support import wait_for_exit, wait_until
from tests.util.collective.support import Rank, error_of, group_of, join, on_each, start


def reduce_ones(_, shape=2, dtype="float64"):
    collective.allreduce(values := np.ones(shape, dtype))
    return values


def shorten(_, **seconds):
    vars(mesh).update(seconds, _REVIEW_INTERVAL=20)


def test_a_dead_rank_fails_all_the_others_and_a_new_group_can_follow(runtime):
    ranks = group_of(3)
    waiting = start(ranks[:2], reduce_ones)

    ray.kill(ranks[2])

    for ref in [*waiting, *start(ranks[:2], reduce_ones)]:
        assert "'default' has failed. Rank 2, at 127.0.0.1, has died" in error_of(ref)
    on_each(ranks[:2], lambda _: collective.destroy_collective_group())
    assert on_each(join([*ranks[:2], Rank.remote()]), reduce_ones)[2].tolist() == [3, 3]


def test_a_death_is_noticed_while_another_rank_is_late(runtime):
    ranks = group_of(3)
    waiting = ranks[0].run.remote(collective.barrier)

    ray.kill(ranks[2])

    assert "Rank 2, at 127.0.0.1, has died" in error_of(waiting)
    assert "Rank 2, at 127.0.0.1, has died" in error_of(ranks[1].run.remote(collective.barrier))


def test_a_forked_child_does_not_hide_its_parents_death(runtime, gate):
    def fork_and_die():
        if not os.fork():
            os.setsid()
            gate.pass_through()
            os._exit(0)
        gate.wait_for_arrivals()
        os.kill(os.getpid(), signal.SIGKILL)

    ranks = group_of(2)
    ranks[1].run.remote(fork_and_die)

    assert "has died" in error_of(ranks[0].run.remote(collective.barrier))
    gate.open()
    wait_for_exit(*gate.arrivals())


def test_ranks_that_disagree_are_all_told_how(runtime):
    ranks = [Rank.remote(), Rank.remote()]
    for program, first, second in [
        (lambda n: reduce_ones(n, 2 + n), "allreduce(SUM) of float64 (2,)", "float64 (3,)."),
        (lambda n: reduce_ones(n, (2 + n, 3 - n)), "(2, 3), but", "(3, 2)."),
        (lambda n: reduce_ones(n, 2, ["int64", "float64"][n]), "of int64", "of float64"),
        (lambda n: reduce_ones(n) if n else collective.barrier(), "called barrier", "allreduce"),
        (lambda n: collective.broadcast(np.ones(1), n), "from rank 0, but", "from rank 1."),
        (lambda n: collective.send(np.ones(1), 1 - n), "0 to rank 1, but", "1 to rank 0."),
    ]:
        join(ranks)

        one, other = map(error_of, start(ranks, program))

        assert one == other
        assert 0 < one.index(first) < one.index(second), one
        on_each(ranks, lambda _: collective.destroy_collective_group())


def test_ranks_that_join_with_different_sizes_are_refused(runtime):
    def program(rank):
        collective.init_collective_group(2 + rank, rank, "gloo")

    ranks = [Rank.remote(), Rank.remote()]

    for ref in start(ranks, program):
        assert "rank 0 has world_size=2" in error_of(ref)
    assert on_each(join(ranks), reduce_ones)[0].tolist() == [2, 2]


def test_two_processes_cannot_have_one_rank(runtime):
    ranks = [Rank.remote() for _ in range(3)]

    joining = start(ranks, lambda n: collective.init_collective_group(3, min(n, 1), "gloo"))

    assert "Two processes have joined as rank 1" in error_of(joining[0])
    assert all("has failed" in error_of(ref) for ref in joining[1:])


def test_the_wait_for_rank_zero_ends_even_if_an_earlier_one_was_killed(runtime, capfd):
    killed = Rank.remote()
    pid = ray.get(killed.run.remote(os.getpid))
    ray.get(killed.run.remote(shorten, 0, FIRST_NOTICE=0))
    killed.run.remote(collective.init_collective_group, 2, 0, "gloo")
    wait_until(lambda: "for rank 1 in init_collective" in capfd.readouterr().err, "it waits")
    ray.kill(killed)
    wait_for_exit(pid)

    with pytest.raises(RuntimeError, match=r"for rank 0 in .* cannot be reached .* gloo_timeout"):
        collective.init_collective_group(2, 1, "gloo", gloo_timeout=50)

    assert on_each(group_of(2), reduce_ones)[0].tolist() == [2, 2]


def test_a_late_rank_is_named_and_then_awaited(runtime, capfd):
    ranks = [Rank.remote() for _ in range(3)]
    on_each(ranks, lambda rank: shorten(rank, FIRST_NOTICE=0.05))
    join(ranks)
    waiting, seen = start(ranks[:2], reduce_ones), []

    def has_notices():
        seen.append(capfd.readouterr().err)
        return "".join(seen).count("s for rank 2 in allreduce(SUM) of float64 (2,).") >= 2

    wait_until(has_notices, "the ranks have said whom they wait for")

    assert ray.get([*waiting, ranks[2].run.remote(reduce_ones, 2)])[0].tolist() == [3, 3]


def test_the_wait_for_a_rank_that_never_comes_has_an_end(runtime):
    ranks = group_of(2)
    on_each(ranks, lambda rank: shorten(rank, LONGEST_WAIT=0.05))

    assert "s for rank 1 in barrier." in error_of(ranks[0].run.remote(collective.barrier))


def test_destroying_a_group_ends_the_waits_of_other_ranks(runtime):
    ranks = group_of(2)
    waiting = ranks[0].run.remote(collective.barrier)

    ranks[1].run.remote(collective.destroy_collective_group)

    assert "Rank 1 has left the group." in error_of(waiting)


def test_destroying_a_group_ends_the_wait_of_another_thread(runtime):
    def program():
        with ThreadPoolExecutor(1) as pool:
            joining = pool.submit(collective.init_collective_group, 2, 0, "gloo")
            wait_until(lambda: collective.is_group_initialized("default"), "it is joining")
            collective.destroy_collective_group()
            joining.result()

    assert "Rank 0 has left the group." in error_of(Rank.remote().run.remote(program))
