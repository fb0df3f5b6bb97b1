"""The queue's order and the masking of secrets, with no cluster."""

from hypothesis import given
from hypothesis import strategies as st

from localray.core.masking import Masker
from localray.jobs.queue import JobQueue


def queue_of(limit, *kinds):
    queue = JobQueue(limit)
    for number, needs in enumerate(kinds):
        queue.add(number, needs.split())
    return queue


def test_a_burst_goes_in_order_and_never_past_the_limit():
    queue, order = queue_of(3, *[""] * 1000), []
    while len(order) < 1000:
        order += queue.take(0)
        assert len(queue.active) <= 3
        queue.remove(min(queue.active))

    assert order == list(range(1000))


def test_a_job_that_waits_for_resources_holds_up_only_those_that_want_the_same():
    queue = queue_of(10, "GPU", "GPU CPU", "CPU", "", "disk")

    assert queue.take(0) == [0, 3, 4]
    queue.on_booked(0)
    assert queue.take(0) == [1]
    queue.remove(1)
    assert queue.take(0) == [2]


def test_a_retry_gives_up_its_turn_while_it_rests_and_then_has_its_old_place():
    queue = queue_of(1, "", "", "")
    queue.take(0)
    queue.rest(0, until=5)

    assert (queue.take(1), queue.next_retry()) == ([1], 5)
    queue.remove(1)
    assert queue.take(5) == [0]


def test_a_job_can_leave_from_any_place():
    queue = queue_of(1, "CPU", "CPU", "CPU", "CPU")
    queue.take(0)
    queue.rest(0, until=5)
    queue.take(0)
    for job in (0, 1, 2):
        queue.remove(job)

    assert (queue.take(9), queue.next_retry()) == ([3], None)


@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.text("abc", max_size=5), max_size=6),
)
def test_how_the_output_is_cut_makes_no_difference(secrets, pieces):
    masker = Masker(secrets)

    shown = b"".join(masker.feed(piece.encode()) for piece in pieces)
    shown += masker.feed(b"", is_last=True)

    assert shown.decode() == Masker(secrets).data("".join(pieces))
    assert not any(secret.encode() in shown for secret in secrets)


def test_output_that_can_begin_no_secret_is_not_held_back():
    assert Masker(["hunter2"]).feed(b"50% done") == b"50% done"


def test_a_secret_of_several_lines_is_masked_line_by_line_and_as_python_shows_it():
    secret = "{\n  first long line\n  second long line\n}"
    masker = Masker([secret, ""])

    assert masker.data(["(pid=1) second long line", repr(secret), "{}"]) == [
        "(pid=1) ***",
        "'***'",
        "{}",
    ]
