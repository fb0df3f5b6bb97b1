"""What the chaos command has found, without the chance."""

from tests.support import run_driver


def test_a_template_that_has_ended_is_not_troubled_by_a_late_exit(tmp_path):
    source = """
        import gc, signal, socket
        from localray.cluster.node.template import Template

        orders, daemon = socket.socketpair()
        daemon.close()
        Template(orders, orders, print).run()
        gc.unfreeze()
        gc.collect()
        signal.raise_signal(signal.SIGCHLD)
    """

    assert run_driver(tmp_path, source) == ("", "")
