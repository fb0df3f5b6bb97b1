"""The controller's decisions, with no cluster and a clock that the test turns."""

import random

import pytest

from localray.train import Checkpoint
from localray.train import messages as m
from localray.train.control import layout
from localray.train.control.controller import (
    Close,
    Controller,
    Dismiss,
    Explain,
    State,
    Tell,
    Timing,
)

BROKEN_CONNECTION = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")


class Gang:
    def __init__(self, size=2, **timing):
        self.controller = Controller(size, Timing(**timing))
        self.now, self.counts, self.actions = 0.0, [0] * size, []

    def send(self, rank, event):
        self.actions += self.controller.on_event(rank, event, self.now)
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        self.actions += self.controller.advance(self.now)
        self.controller.check_invariants()

    def report(self, rank, checkpoint=False, uploads=True):
        self.counts[rank] += 1
        self.send(rank, m.Reported({"n": self.counts[rank] - 1}, checkpoint))
        if checkpoint and uploads:
            self.upload(rank)

    def upload(self, rank):
        self.send(rank, m.Uploaded(self.counts[rank] - 1, m.Part(Checkpoint(f"/{rank}"), True)))
        self.send(rank, m.Asked(self.counts[rank], m.Settle(self.counts[rank])))

    def sample(self, rank, seconds, collective=None):
        self.controller.on_stillness(rank, m.Stillness(seconds, collective), self.now)

    def fail(self, rank, error):
        self.send(rank, m.Failed(error, repr(error)))

    def of(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def kept(self):
        return [(a.round.index, sorted(a.round.parts)) for a in self.of(Close) if a.round.is_whole]

    def answers(self, rank):
        orders = [action.order for action in self.of(Tell) if action.rank == rank]
        return [order for order in orders if isinstance(order, m.Answer)]

    def is_waiting(self, rank):
        return self.counts[rank] not in [answer.id for answer in self.answers(rank)]


def test_a_checkpoint_counts_once_every_rank_has_reached_it_and_uploaded():
    gang = Gang(3)
    gang.report(0, checkpoint=True)
    assert gang.of(Tell) == [Tell(1, m.Hurry(1)), Tell(2, m.Hurry(1))]
    gang.report(1, checkpoint=True, uploads=False)
    gang.report(2)
    gang.wait(50)
    assert gang.is_waiting(0) and not gang.kept() and not gang.of(Explain)

    gang.upload(1)

    assert gang.kept() == [(0, [0, 1])]
    assert not gang.is_waiting(0)


def test_a_rank_that_reports_alone_waits_once_and_then_never_again():
    gang = Gang()
    gang.report(0, checkpoint=True)
    gang.wait(5)
    assert not gang.is_waiting(0)
    assert not gang.kept(), "rank 1 may yet be writing its part"

    for _ in range(2):
        gang.report(0, checkpoint=True)
        assert not gang.is_waiting(0)

    assert gang.kept() == [(0, [0]), (1, [0]), (2, [0])]
    (explanation,) = gang.of(Explain)
    assert "Rank 0 has waited 5 s at its report 1 for rank 1" in explanation.text
    assert explanation.ranks == [0, 1]


@pytest.mark.parametrize("collective", ["backward", None])
def test_a_lone_checkpoint_counts_when_the_other_ranks_wait_for_its_rank(collective):
    gang = Gang()
    gang.report(0, checkpoint=True)
    gang.wait(4)
    if collective:
        gang.sample(1, 3, collective)
    else:
        gang.send(1, m.Asked(7, m.Meet("barrier", None)))
    gang.wait(1)

    assert gang.kept() == [(0, [0])] and not gang.is_waiting(0)
    assert not gang.of(Explain)


@pytest.mark.parametrize("is_saving", [True, False])
def test_a_reader_waits_for_a_slow_rank_0_unless_that_waits_for_it(is_saving):
    gang = Gang()
    gang.report(1)
    gang.send(1, m.Asked(1, m.Settle(1, is_reading=True)))
    gang.wait(30)
    assert gang.is_waiting(1) and "has waited 30 s for rank 0" in gang.of(Explain)[0].text

    gang.report(0, checkpoint=True) if is_saving else gang.sample(0, 3, "all_reduce")
    gang.wait(0)

    assert not gang.is_waiting(1) and bool(gang.kept()) == is_saving


def test_a_checkpoint_from_the_background_says_whom_it_waits_for():
    gang = Gang()
    gang.send(0, m.Reported({}, True))
    gang.send(0, m.Uploaded(0, m.Part(Checkpoint("/0"), True)))
    for _ in range(2):
        gang.wait(10)

    (explanation,) = gang.of(Explain)
    assert "does not count yet. It has waited 10 s for rank 1 (rank 1 has" in explanation.text


def test_a_rank_that_is_known_to_hand_in_files_is_not_written_off_for_being_slow():
    gang = Gang()
    gang.report(0, checkpoint=True)
    gang.report(1, checkpoint=True)
    for _ in range(5):
        gang.report(0, checkpoint=True)
        gang.wait(100)
    assert gang.kept() == [(0, [0, 1])]

    for _ in range(5):
        gang.report(1, checkpoint=True)

    assert gang.kept() == [(index, [0, 1]) for index in range(6)]


def test_checkpoints_do_not_pile_up_for_a_rank_that_has_stopped_reporting():
    gang = Gang()
    gang.report(1, checkpoint=True)
    for _ in range(40):
        gang.report(0, checkpoint=True)
        gang.wait(5)

    assert len(gang.kept()) == 40 - 16
    assert sum("has no files of rank 1" in each.text for each in gang.of(Explain)) == 1


def test_the_files_of_a_rank_that_was_written_off_still_arrive():
    gang = Gang()
    for _ in range(2):
        gang.report(0, checkpoint=True)
        gang.wait(5)

    gang.report(1, checkpoint=True)

    assert gang.kept() == [(0, [0]), (1, [0]), (0, [1])]
    assert gang.of(Close)[-1].round.is_late


def test_no_round_closes_without_a_slow_rank_0():
    gang = Gang()
    for _ in range(3):
        gang.report(1)
        gang.wait(100)
    assert not gang.of(Close)

    gang.report(0)

    assert [close.round.metrics for close in gang.of(Close)] == [{0: {"n": 0}, 1: {"n": 0}}]


def test_a_checkpoint_that_lacks_a_dead_ranks_files_never_counts():
    gang = Gang()
    gang.report(0, checkpoint=True)
    gang.report(1, checkpoint=True, uploads=False)
    gang.fail(1, MemoryError())
    gang.send(0, m.Flushed())

    assert gang.controller.state is State.FAILED
    assert not gang.kept() and len(gang.of(Close)) == 1


def test_a_checkpoint_that_a_failed_rank_had_passed_is_finished_first():
    gang = Gang()
    gang.report(1)
    gang.fail(1, ValueError())
    gang.send(0, m.Flushed())
    gang.report(0, checkpoint=True, uploads=False)
    gang.wait(20)
    assert gang.controller.state is State.FAILING

    gang.upload(0)

    assert gang.controller.state is State.FAILED
    assert gang.kept() == [(0, [0])]


@pytest.mark.parametrize(
    "echo",
    [
        BROKEN_CONNECTION,
        ValueError("Ring Allreduce failed.\n- [socket.h:79|]: Poll error condition:Success code:0"),
        RuntimeError(
            "The collective group 'g' has failed. Rank 2, at ::1, has died or was cut off."
        ),
    ],
)
def test_a_broken_connection_waits_for_its_cause_and_is_left_out(echo):
    gang = Gang(3)
    gang.fail(0, echo)
    gang.wait(3)
    gang.fail(2, cause := ValueError("bad batch"))

    assert gang.controller.state is State.FAILED
    error = gang.controller.error
    assert error.worker_failures == {2: cause} and error.__cause__ is cause
    assert "[Rank 2] ValueError('bad batch')" in str(error) and "peer" not in str(error)


def test_a_broken_connection_with_no_cause_is_the_error():
    gang = Gang()
    gang.fail(0, BROKEN_CONNECTION)
    gang.wait(5)

    assert gang.controller.state is State.FAILED
    assert gang.controller.error.worker_failures == {0: BROKEN_CONNECTION}


def test_a_collective_that_waits_for_a_returned_rank_is_ended():
    gang = Gang(3)
    gang.send(2, m.Returned(None))
    gang.sample(0, 9, "all_reduce")
    gang.wait(0)
    assert not gang.actions

    gang.sample(0, 10, "all_reduce")
    gang.wait(1)
    gang.wait(1)
    gang.fail(0, BROKEN_CONNECTION)

    (explanation,) = gang.of(Explain)
    assert "with rank 0 in all_reduce. It waits for rank 1." in explanation.text
    assert gang.of(Dismiss) == [Dismiss([2])]
    assert "had already returned on rank 2" in str(gang.controller.error)


def test_a_gang_in_which_nothing_moves_is_described_once():
    gang = Gang()
    for seconds in (59, 60, 61):
        for rank in (0, 1):
            gang.sample(rank, seconds)
        gang.wait(1)

    assert gang.actions == [Explain("No rank has moved or reported for 60 s.", [0, 1])]


def test_a_harmless_wait_does_not_use_up_the_explanation_of_a_hang():
    gang = Gang()
    for seconds in (10, 30, 0, 10, 30, 0, 10, 41, 60):
        gang.sample(1, seconds, "barrier")
        gang.wait(0)

    assert [each.text.split()[6] for each in gang.of(Explain)] == ["10", "41"]


def test_ranks_that_are_stuck_in_different_collectives_are_explained_once():
    gang = Gang()
    for seconds in (9, 10):
        gang.sample(0, seconds + 1, "broadcast")
        gang.sample(1, seconds, "all_reduce")
        gang.wait(1)

    (explanation,) = gang.of(Explain)
    assert "with rank 0 in broadcast and rank 1 in all_reduce." in explanation.text


def test_a_rank_that_does_not_answer_is_the_one_that_is_waited_for():
    gang = Gang()
    gang.sample(1, 0, "backward")
    gang.wait(10)
    gang.sample(0, 10, "backward")
    gang.wait(0)
    gang.wait(60)

    stuck, still = gang.of(Explain)
    assert "with rank 0 in backward. It waits for rank 1." in stuck.text
    assert still.text == "No rank has moved or reported for 60 s."


def test_a_meeting_ends_at_its_timeout():
    gang = Gang(meeting_timeout=30)
    gang.send(1, m.Asked(7, m.Meet("barrier", None)))
    gang.wait(10)
    assert gang.actions == [
        Explain("Rank 1 called barrier() 10 s ago, and rank 0 has not.", [1, 0])
    ]

    gang.wait(20)

    assert isinstance(gang.answers(1)[0].error, TimeoutError)


def test_whatever_the_ranks_do_the_gang_ends_and_no_part_is_lost():
    for seed in range(200):
        play(seed)


def play(seed):
    dice = random.Random(seed)
    size, is_in_step = dice.randint(1, 4), seed % 2
    lengths = [8 if is_in_step else dice.randint(0, 25) for _ in range(size)]
    plans = [[dice.random() < 0.4 for _ in range(length)] for length in lengths]
    gang, running, uploading = Gang(size), set(range(size)), set()

    for _ in range(10_000):
        if not running:
            break
        gang.wait(0 if is_in_step else dice.choice([0, 0, 1, 6]))
        rank = dice.choice(sorted(running))
        done = gang.counts[rank]
        if rank in uploading:
            uploading.remove(rank)
            gang.upload(rank)
        elif done and plans[rank][done - 1] and gang.is_waiting(rank):
            continue
        elif done == lengths[rank]:
            running.remove(rank)
            gang.send(rank, m.Returned(rank))
        else:
            gang.report(rank, plans[rank][done], uploads=False)
            uploading |= {rank} if plans[rank][done] else set()

    assert (gang.controller.state, gang.controller.return_value) == (State.FINISHED, 0)
    given = sorted((i, r) for r, plan in enumerate(plans) for i, has in enumerate(plan) if has)
    assert sorted((index, rank) for index, ranks in gang.kept() for rank in ranks) == given
    if is_in_step:
        assert [index for index, _ in gang.kept()] == sorted({index for index, _ in given})


def test_ranks_are_grouped_by_node_in_the_order_of_their_gpus():
    nodes, gpus = ["b", "a", "b", "b"], [["10"], ["0"], ["2"], ["2"]]

    assert layout.rank_order(nodes, gpus) == [2, 3, 0, 1]
    assert layout.shared_gpus(nodes, gpus) == {"b": "2,10", "a": "0"}
    assert layout.positions(["b", "b", "a"]) == [(0, 3, 0, 2, 0), (1, 3, 1, 2, 0), (2, 3, 0, 1, 1)]


@pytest.mark.parametrize(
    ("strategy", "count"), [("PACK", 4), ("STRICT_PACK", 3), ("STRICT_SPREAD", 2)]
)
def test_how_many_workers_fit(strategy, count):
    nodes = [{"CPU": 8, "GPU": 0.3}, {"CPU": 1, "GPU": 4}, {"CPU": 8}]

    assert layout.how_many_fit({"CPU": 1, "GPU": 0.1}, nodes, strategy) == count
