"""What the chaos command has found, without the chance."""

import pytest

import localray as ray
from tests.support import PATIENCE, run_driver


def test_a_template_that_has_ended_is_not_troubled_by_a_late_exit(tmp_path):
    source = """
        import gc, signal, socket
        from localray.node.template import Template

        orders, daemon = socket.socketpair()
        daemon.close()
        Template(orders, orders, print).run()
        gc.unfreeze()
        gc.collect()
        signal.raise_signal(signal.SIGCHLD)
    """

    assert run_driver(tmp_path, source) == ("", "")


def test_an_interrupt_cannot_land_in_a_finalizer_and_lose_its_release(tmp_path):
    source = """
        import _thread, operator
        from localray.transport.reactor import Finalizer, Reactor

        reactor = Reactor()
        held = [Finalizer(reactor, print)]
        try:
            # One C call, so that the interrupt is pending when the finalizer is collected.
            list(map(operator.methodcaller("__call__"), (_thread.interrupt_main, held.clear)))
        except KeyboardInterrupt:
            print("interrupted", len(reactor.calls))
    """

    assert run_driver(tmp_path, source) == ("interrupted 1\n", "")


@pytest.mark.init(num_cpus=1)
def test_an_interrupted_submission_leaves_no_generator_waiting_for_a_reader(runtime, monkeypatch):
    @ray.remote(_generator_backpressure_num_objects=1)
    def count():
        yield from range(3)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ray.ObjectRefGenerator, "__init__", interrupt)
        count.remote()

    assert ray.get(count.options(num_returns=3).remote(), timeout=PATIENCE) == [0, 1, 2]
