"""When another thread may act in the reactor's place."""

from contextlib import closing

from localray.transport.reactor import Reactor


def test_a_visit_is_refused_during_a_turn_and_after_the_last():
    """What a late visitor sent would never be answered or failed."""
    admitted = []
    with closing(Reactor()) as reactor:

        def try_visit():
            admitted.append(reactor.run_if_idle(lambda: True))

        try_visit()
        reactor.call_soon(try_visit)
        reactor.call_soon(reactor.stop)
        reactor.run()
        try_visit()

    assert admitted == [True, False, False]
