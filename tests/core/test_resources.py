"""Amounts of resources add up exactly, and a ledger ends as it began."""

from collections import Counter
from fractions import Fraction

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from localray.control.ledger import Ledger
from localray.core import resources
from localray.core.resources import UNIT, to_fixed, to_floats
from tests.properties import names, quick

units = st.integers(1, 10**15)
gpu_amounts = st.sampled_from([0, 0.1, 0.25, 0.5, 0.6, 1, 2])
requests = st.fixed_dictionaries({"CPU": st.sampled_from([0, 0.1, 0.3, 1]), "GPU": gpu_amounts})


@quick
@given(st.dictionaries(names, units))
def test_an_amount_of_four_decimals_survives_both_ways(counts):
    floats = {name: count / UNIT for name, count in counts.items()}

    assert to_fixed(floats) == tuple(sorted(counts.items()))
    assert to_floats(to_fixed(floats)) == floats


@quick
@given(st.lists(st.integers(1, 10 * UNIT), min_size=1, max_size=30))
def test_parts_fill_their_sum_exactly(counts):
    ledger = Ledger(to_fixed({"x": sum(counts) / UNIT}), {})

    for count in counts:
        part = to_fixed({"x": count / UNIT})
        assert ledger.fits(part)
        ledger.take(part, lasting=False)

    assert not ledger.fits(to_fixed({"x": 1 / UNIT}))


@quick
@given(st.integers(1, 1000))
@example(6)
def test_n_shares_of_one_nth_fit_in_one(n):
    ((_, share),) = to_fixed({"GPU": 1 / n})

    assert UNIT - n < share * n <= UNIT


@quick
@given(st.floats() | st.integers() | st.fractions() | st.decimals() | names)
@example(10**400)
@example(Fraction(1, 10**400))
@example(resources.MAX_AMOUNT)
def test_an_amount_is_refused_or_else_can_be_sent_and_is_not_lost(amount):
    try:
        resources.check_amount("memory", amount)
    except (TypeError, ValueError) as error:
        assert str(error).startswith("memory ")
    else:
        fixed = to_fixed({"memory": amount})
        assert (
            msgspec.msgpack.decode(msgspec.msgpack.encode(fixed), type=resources.Amounts) == fixed
        )
        assert [count > 0 for _, count in fixed] == [True] * bool(amount)


@quick
@given(st.lists(st.tuples(requests, st.booleans()) | st.integers(0, 9), max_size=40))
def test_a_ledger_never_overbooks_a_device_and_gets_everything_back(steps):
    total, devices = to_fixed({"CPU": 3, "GPU": 3}), dict.fromkeys("abc", UNIT)
    ledger, held = Ledger(total, devices), []

    def give_back(index):
        amounts, shares, lasting = held.pop(index)
        ledger.give_back(amounts, shares, lasting=lasting)

    for step in steps:
        if isinstance(step, int):
            if held:
                give_back(step % len(held))
        elif ledger.fits(amounts := to_fixed(step[0])):
            shares = ledger.take(amounts, lasting=step[1])
            assert sum(shares.values()) == resources.amount_of("GPU", amounts)
            held.append((amounts, shares, step[1]))
        in_use = sum((Counter(shares) for _, shares, _ in held), Counter())
        assert max(in_use.values(), default=0) <= UNIT
        assert min(ledger.available.values()) >= 0

    while held:
        give_back(0)
    assert ledger.would_fit_after_tasks(total)
    assert ledger.fits(total)
    assert ledger.take(total, lasting=False) == devices
