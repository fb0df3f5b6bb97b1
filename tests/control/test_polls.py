"""One question to many peers, of whom some never answer."""

from localray.control.polls import Polls
from localray.protocol.messages import ListTasks


class Peer:
    def request(self, request, on_answer, on_loss):
        self.answer, self.vanish = on_answer, on_loss


def test_a_poll_ends_when_everyone_has_answered_or_gone():
    results, (first, second) = [], (Peer(), Peer())
    Polls(lambda: 0).ask([first, second], ListTasks(), 1, results.append)

    first.answer("first")
    assert results == []
    second.vanish()

    assert results == [["first"]]


def test_a_poll_of_nobody_ends_at_once():
    results = []
    Polls(lambda: 0).ask([], ListTasks(), 1, results.append)

    assert results == [[]]


def test_an_answer_after_the_deadline_changes_nothing():
    moments, results, (quick, slow) = [0], [], (Peer(), Peer())
    polls = Polls(lambda: moments[-1])
    polls.ask([quick, slow], ListTasks(), 1, results.append)
    quick.answer("quick")
    polls.tick()
    assert results == []

    moments.append(2)
    polls.tick()
    slow.answer("slow")

    assert results == [["quick"]]
