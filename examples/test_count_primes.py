"""Break count_primes.py in each way that it claims to survive: `pytest examples`."""

import pytest
from count_primes import Tally, count, start_sieves

import localray as ray
from localray.testing import Gate, kill_worker, lose_object

BLOCKS, PRIMES = 4, 78_498  # Below a million.


def test_a_killed_sieve_is_run_again(localray_runtime, tmp_path):
    gate = Gate()
    sieves = start_sieves(BLOCKS, on_start=gate.pass_through)
    gate.wait_for_arrivals(2)  # One for each CPU.

    kill_worker(sieves[0])
    gate.open()

    assert count(sieves, Tally.remote(tmp_path)) == PRIMES
    gate.wait_for_arrivals(BLOCKS + 1)


# The driver is on the head, which has no CPU and so runs no sieve.
@pytest.mark.localray(nodes=[{"num_cpus": 0}, {"num_cpus": 1}, {"num_cpus": 1}])
def test_the_work_of_a_dead_node_moves_to_another(localray_cluster, tmp_path):
    gate = Gate()
    sieves = start_sieves(BLOCKS, on_start=gate.pass_through)
    gate.wait_for_arrivals(2)

    localray_cluster.node_of(sieves[0]).kill()
    gate.open()

    assert count(sieves, Tally.remote(tmp_path)) == PRIMES


def test_a_lost_sieve_is_made_again(localray_runtime, tmp_path):
    sieves = start_sieves(BLOCKS)

    lose_object(sieves[0])

    assert count(sieves, Tally.remote(tmp_path)) == PRIMES


def test_a_killed_tally_forgets_nothing_and_counts_nothing_twice(localray_runtime, tmp_path):
    tally, sieves = Tally.remote(tmp_path), start_sieves(BLOCKS)
    count(sieves, tally)

    kill_worker(tally)

    assert ray.get(tally.total.remote()) == PRIMES
    assert count(sieves, tally) == PRIMES
